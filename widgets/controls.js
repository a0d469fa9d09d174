// Shows HTML that Python has made and escaped, and reports clicks on what has a data-action.

function render({ model, el }) {
  el.classList.add("nbtrt-controls");
  el.tabIndex = -1; // it takes the focus from a control that goes

  function tick() {
    const ticked = model.get("ticked");
    for (const box of el.querySelectorAll("input[data-action]")) {
      box.checked = (ticked[box.dataset.action] ?? []).includes(box.dataset.value);
    }
  }

  function draw() {
    const focused = el.contains(document.activeElement) && document.activeElement.dataset.value;
    el.innerHTML = model.get("value");
    tick();
    const controls = [...el.querySelectorAll("[data-action]")];
    const same = controls.find((control) => control.tabIndex >= 0 && control.dataset.value === focused);
    if (focused) (same ?? el).focus({ preventScroll: true });
  }

  el.addEventListener("click", (event) => {
    const control = event.target.closest("[data-action]");
    if (control) model.send({ ...control.dataset, on: control.checked });
  });
  // JupyterLab would take these for its own commands.
  el.addEventListener("keydown", (event) => {
    if (event.key === "Enter" || event.key === " ") event.stopPropagation();
  });
  el.setAttribute("data-lm-suppress-shortcuts", "true");
  model.on("change:value", draw);
  model.on("change:ticked", tick);
  draw();
}

export default { render };
