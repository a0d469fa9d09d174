// The shape editor's sliders and plot. A drag is answered here, since the kernel may be busy;
// only its end goes to Python, which checks the ranges against the model.

const ENDS = ["min", "opt", "max"];
const FIELDS = [...ENDS, "step", "name"];
const SVG = "http://www.w3.org/2000/svg";
const BINS = 56;
const PAUSE = 350; // milliseconds after a key, before Python is asked

function make(tag, attributes = {}, ...children) {
  const node = tag.startsWith("svg:") ? document.createElementNS(SVG, tag.slice(4)) : document.createElement(tag);
  set(node, attributes).append(...children);
  return node;
}

function set(node, attributes) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

const whole = (text) => (/^\d+$/.test(text) ? Number(text) : NaN);
const numbers = (entry) => Object.fromEntries([...ENDS, "step"].map((f) => [f, whole(entry[f])]));
const isValid = (span) => span.min <= span.opt && span.opt <= span.max && span.step > 0;
const logOf = (size) => Math.log(size || 0.5);
const sizeOf = (axis, call) => (Array.isArray(axis.seen) ? axis.seen[call] : axis.seen);
const colour = (number) => `var(--nb-profile-${number % 6})`;
const percent = (share) => (share === 0 || share === 1 ? `${100 * share}%` : `${(Math.min(Math.floor(1000 * share), 999) / 10).toFixed(1)}%`);

// A logarithmic scale onto 0..1, with room beyond all that is seen or set.
function scaleFor(axis, spans, room = 2) {
  const sizes = [axis.seen ?? [], spans.flatMap((span) => [span.min, span.max])].flat().filter(Number.isFinite);
  const low = room > 1 ? Math.min(1, ...sizes) : Math.min(...sizes);
  const top = Math.max(2 * room, ...sizes);
  const high = room > 1 ? 2 ** Math.ceil(Math.log2(top * 1.4)) : top;
  const [start, width] = [logOf(low), logOf(high) - logOf(low) || 1];
  const ticks = [];
  const ratio = high / (low || 1) > 2048 ? 4 : 2;
  for (let tick = 1; tick <= high; tick *= ratio) if (tick >= low) ticks.push(tick);
  return {
    ticks: low ? ticks : [0, ...ticks],
    at: (size) => Math.min(Math.max((logOf(size) - start) / width, 0), 1),
    sizeAt: (place) => (place <= 0 ? low : Math.exp(start + Math.min(place, 1) * width)),
  };
}

// As `fit_of` in shapes/traffic.py: each call goes to the nearest opt among the profiles that take it.
function fitOf({ axes, profiles, counts }) {
  const spans = profiles.map((profile) => profile.map(numbers));
  const rows = [...axes.keys()].filter((row) => !axes[row].isSum);
  const taken = profiles.map(() => 0);
  let distances = 0;
  const owners = counts.map((count, call) => {
    let [owner, least] = [-1, Infinity];
    spans.forEach((profile, number) => {
      let distance = 0;
      for (const row of rows) {
        const [size, { min, opt, max, step }] = [sizeOf(axes[row], call), profile[row]];
        if (!(min <= size && size <= max && (size - min) % step === 0)) return;
        distance += Math.abs(logOf(size) - logOf(opt));
      }
      if (distance < least - 1e-9) [owner, least] = [number, distance];
    });
    if (owner >= 0) [taken[owner], distances] = [taken[owner] + count, distances + count * least];
    return owner;
  });
  const [total, covered] = [counts, taken].map((each) => each.reduce((a, b) => a + b, 0));
  return { owners, total, covered, ratio: Math.exp(distances / covered), shares: taken.map((n) => n / total) };
}

// The span with one end at a size, on its steps. The other ends give way.
function moved(span, end, wanted) {
  const lowest = span.min % span.step || (span.min && wanted >= 0.75 ? span.step : 0);
  const size = Math.max(span.min + Math.round((wanted - span.min) / span.step) * span.step, lowest);
  const order = ENDS.indexOf(end);
  return Object.fromEntries(ENDS.map((other, at) => [other, String(at === order ? size : (at < order ? Math.min : Math.max)(span[other], size))]));
}

class AxisRow {
  constructor(editor, row) {
    Object.assign(this, { editor, row });
    const { label, where } = editor.state.axes[row];
    this.bars = make("div", { class: "nbtrt-seen" });
    this.band = make("div", { class: "nbtrt-band" });
    this.ticks = make("div", { class: "nbtrt-ticks" });
    this.handles = Object.fromEntries(ENDS.map((end) => [end, this.handle(end, label)]));
    this.track = make("div", { class: "nbtrt-track" }, this.band, this.bars, this.ticks, ...Object.values(this.handles));
    this.inputs = Object.fromEntries(FIELDS.map((field) => [field, this.input(field, label)]));
    this.fault = make("div", { class: "nbtrt-bad", role: "alert" });
    const title = make("div", { class: "nbtrt-axis-name" }, this.inputs.name, make("div", { class: "nbtrt-dim", title: where }, where));
    const fields = [...ENDS, "step"].map((field) => make("label", { class: `nbtrt-${field}` }, field, this.inputs[field]));
    this.node = make("div", { class: "nbtrt-axis" }, title, this.track, make("div", { class: "nbtrt-fields" }, ...fields), this.fault);
  }

  get entry() {
    return this.editor.state.profiles[this.editor.state.selected][this.row];
  }

  handle(end, label) {
    const node = make("div", { class: `nbtrt-handle nbtrt-at-${end}`, role: "slider", tabindex: 0, "aria-label": `${label} ${end}` });
    const move = (size) => {
      Object.assign(this.entry, moved(numbers(this.entry), end, size));
      this.editor.update();
    };
    node.addEventListener("pointerdown", (down) => {
      const box = this.track.getBoundingClientRect();
      const offset = down.clientX - box.width * this.scale.at(whole(this.entry[end]));
      down.preventDefault();
      node.focus();
      node.setPointerCapture(down.pointerId);
      this.editor.isDragging = true;
      node.onpointermove = (event) => move(this.scale.sizeAt((event.clientX - offset) / box.width));
    });
    node.addEventListener("lostpointercapture", () => {
      [node.onpointermove, this.editor.isDragging] = [null, false];
      this.editor.send(this.row, ENDS);
    });
    node.addEventListener("keydown", (event) => {
      const span = numbers(this.entry);
      const [up, down] = [span[end] + span.step, span[end] - span.step];
      const size = { ArrowRight: up, ArrowUp: up, ArrowLeft: down, ArrowDown: down, PageUp: Math.max(2 * span[end], up), PageDown: span[end] / 2, Home: this.scale.sizeAt(0), End: this.scale.sizeAt(1) }[event.key];
      if (size === undefined) return;
      event.preventDefault();
      event.stopPropagation();
      move(size);
      this.editor.send(this.row, ENDS, PAUSE);
    });
    return node;
  }

  input(field, label) {
    const isName = field === "name";
    const node = make("input", { type: "text", spellcheck: "false", "aria-label": `${label} ${field}, typed`, ...(isName ? { placeholder: label } : { inputmode: "numeric" }) });
    // A name regroups the rows, so it waits until it is complete.
    node.addEventListener(isName ? "change" : "input", () => {
      this.entry[field] = node.value.trim();
      this.editor.update();
      this.editor.send(this.row, [field], isName ? 0 : PAUSE);
    });
    return node;
  }

  rescale() {
    const { axes, profiles, counts } = this.editor.state;
    this.scale = scaleFor(axes[this.row], profiles.map((profile) => numbers(profile[this.row])));
    this.ticks.replaceChildren(...this.scale.ticks.map((tick) => make("span", { style: `left:${100 * this.scale.at(tick)}%` }, tick)));
    this.bins = counts.map((_, call) => Math.round(BINS * this.scale.at(sizeOf(axes[this.row], call))));
  }

  update({ owners }) {
    const { axes, counts, selected, faults } = this.editor.state;
    const span = numbers(this.entry);
    for (const [field, input] of Object.entries(this.inputs)) {
      if (input !== document.activeElement) input.value = this.entry[field];
      input.disabled = axes[this.row].isSum && field !== "name";
    }
    const place = (size) => `${100 * this.scale.at(size)}%`;
    for (const [end, node] of Object.entries(this.handles)) {
      set(node, { "aria-valuenow": span[end], "aria-valuemin": this.scale.sizeAt(0), "aria-valuemax": Math.round(this.scale.sizeAt(1)) });
      [node.style.left, node.hidden] = [place(span[end]), !isValid(span)];
    }
    Object.assign(this.band.style, { left: place(span.min), right: `${100 - 100 * this.scale.at(span.max)}%` });
    [this.band.hidden, this.track.style.color] = [!isValid(span), colour(selected)];
    // Each bar stacks the calls that this profile takes, those of others, and those of none.
    const stacks = new Map();
    this.bins.forEach((bin, call) => {
      if (!stacks.has(bin)) stacks.set(bin, [0, 0, 0]);
      stacks.get(bin)[owners[call] === selected ? 0 : owners[call] >= 0 ? 1 : 2] += counts[call];
    });
    const tallest = Math.max(...[...stacks.values()].map(([a, b, c]) => a + b + c));
    const part = (count, kind) => (count ? make("i", { class: `nbtrt-${["own", "others", "missed"][kind]}`, style: `height:${(100 * count) / tallest}%` }) : "");
    this.bars.replaceChildren(...[...stacks].map(([bin, stack]) => make("span", { style: `left:${(100 * bin) / BINS}%` }, ...stack.map(part))));
    const fault = faults.find((each) => each.profile === selected && each.row === this.row);
    this.fault.textContent = fault ? `✗ ${fault.text}` : "";
    this.node.classList.toggle("nbtrt-faulty", Boolean(fault));
  }
}

class Scatter {
  static SIZE = { width: 1000, height: 270, left: 58, right: 24, top: 22, bottom: 44 };

  constructor(editor, rows) {
    Object.assign(this, { editor, rows });
    const { width, height, left, right, top, bottom } = Scatter.SIZE;
    const { axes, profiles, counts } = editor.state;
    const [across, up] = rows.map((row) => scaleFor(axes[row], profiles.map((p) => numbers(p[row])), 1));
    this.x = (size) => left + 14 + (width - left - right - 28) * across.at(size);
    this.y = (size) => height - bottom - 14 - (height - top - bottom - 28) * up.at(size);
    const text = (x, y, anchor, words, more = {}) => make("svg:text", { x, y, "text-anchor": anchor, ...more }, words);
    const most = Math.max(...counts);
    this.dots = counts.map((count, call) => {
      const [a, b] = rows.map((row) => sizeOf(axes[row], call));
      const tip = make("svg:title", {}, `${axes[rows[0]].label} ${a}, ${axes[rows[1]].label} ${b}: ${count} call(s)`);
      return make("svg:circle", { cx: this.x(a), cy: this.y(b), r: 1.8 + 4.5 * Math.sqrt(count / most) }, tip);
    });
    this.boxes = make("svg:g");
    this.node = make(
      "svg:svg",
      { class: "nbtrt-scatter", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "The calls, with each profile's box over them" },
      ...across.ticks.flatMap((tick) => [make("svg:line", { x1: this.x(tick), x2: this.x(tick), y1: top, y2: height - bottom }), text(this.x(tick), height - bottom + 16, "middle", tick)]),
      ...up.ticks.flatMap((tick) => [make("svg:line", { x1: left, x2: width - right, y1: this.y(tick), y2: this.y(tick) }), text(left - 8, this.y(tick) + 4, "end", tick)]),
      text(width / 2, height - 8, "middle", axes[rows[0]].label, { class: "nbtrt-title" }),
      text(0, 0, "middle", axes[rows[1]].label, { class: "nbtrt-title", transform: `translate(16 ${(height - bottom + top) / 2}) rotate(-90)` }),
      ...this.dots,
      this.boxes,
    );
  }

  update({ owners }) {
    const { profiles, selected } = this.editor.state;
    this.dots.forEach((dot, call) => {
      if (dot.owner === owners[call]) return;
      dot.owner = owners[call];
      set(dot, dot.owner < 0 ? { class: "nbtrt-missed", style: "" } : { class: "", style: `fill:${colour(dot.owner)}` });
    });
    this.boxes.replaceChildren(
      ...profiles.flatMap((profile, number) => {
        const [a, b] = this.rows.map((row) => numbers(profile[row]));
        if (!isValid(a) || !isValid(b)) return [];
        const pad = 9 + 2 * (number % 3); // so that boxes with an edge in common stay apart
        const [x, y] = [this.x(a.min) - pad, this.y(b.max) - pad];
        return make(
          "svg:g",
          { class: number === selected ? "nbtrt-box nbtrt-chosen" : "nbtrt-box", style: `color:${colour(number)}` },
          make("svg:rect", { x, y, width: this.x(a.max) + pad - x, height: this.y(b.min) + pad - y, rx: 5 }),
          make("svg:g", { transform: `translate(${this.x(a.opt)} ${this.y(b.opt)})` }, make("svg:path", { d: "M0 -12 12 0 0 12 -12 0Z" }), make("svg:text", { y: 4, "text-anchor": "middle" }, number)),
        );
      }),
    );
  }
}

class Editor {
  constructor(model, el) {
    Object.assign(this, { model, serial: model.get("state").serial, waiting: new Map() });
    this.chips = make("div", { class: "nbtrt-chips", role: "group", "aria-label": "Profiles" });
    this.summary = make("div", { class: "nbtrt-fit", role: "status" });
    [this.main, this.others, this.plot, this.elsewhere] = [0, 1, 2, 3].map(() => make("div"));
    this.more = make("details", {}, make("summary", { class: "nbtrt-dim" }), this.others);
    set(el, { "data-lm-suppress-shortcuts": "true" }).classList.add("nbtrt-ranges");
    el.append(make("div", { class: "nbtrt-top" }, this.chips, this.summary), this.main, this.more, this.plot, this.elsewhere);
  }

  // Python's answer to an earlier edit must not undo a later one.
  load() {
    const state = this.model.get("state");
    if (!state.axes || this.isDragging || this.waiting.size || state.serial < this.serial) return;
    const outline = (each) => JSON.stringify(each?.axes.map((axis) => [axis.where, axis.isMain]));
    const isNew = outline(state) !== outline(this.state);
    this.state = structuredClone(state);
    this.serial = state.serial;
    const { axes, profiles } = this.state;
    if (isNew) {
      this.rows = axes.map((_, row) => new AxisRow(this, row));
      this.main.replaceChildren(...this.rows.filter((_, row) => axes[row].isMain).map((row) => row.node));
      this.others.replaceChildren(...this.rows.filter((_, row) => !axes[row].isMain).map((row) => row.node));
      this.more.firstChild.textContent = `Fixed axes (${this.others.childElementCount})`;
      this.more.hidden = !this.others.childElementCount;
    }
    this.rows.forEach((row) => row.rescale());
    if (this.chips.childElementCount !== profiles.length) {
      this.chips.replaceChildren(...profiles.map((_, number) => this.chip(number)));
    }
    const variety = (row) => new Set([axes[row].seen].flat()).size;
    const varying = [...axes.keys()].filter((row) => !axes[row].isSum && variety(row) > 1);
    this.scatter = varying.length > 1 ? new Scatter(this, varying.sort((a, b) => variety(b) - variety(a)).slice(0, 2)) : null;
    this.plot.replaceChildren(this.scatter?.node ?? "");
    this.update();
  }

  chip(number) {
    const node = make("button", { style: `color:${colour(number)}` }, make("b", {}, `Profile ${number}`), make("span"));
    node.addEventListener("click", () => {
      this.flush();
      this.state.selected = number;
      this.update();
      this.model.send({ serial: ++this.serial, profile: number });
    });
    return node;
  }

  update() {
    const fit = fitOf(this.state);
    const { selected, faults } = this.state;
    for (const view of [...this.rows, this.scatter]) view?.update(fit);
    [...this.chips.children].forEach((chip, number) => {
      set(chip, { "aria-pressed": number === selected }).lastChild.textContent = fit.total ? percent(fit.shares[number]) : "";
    });
    const isAll = fit.covered === fit.total;
    const covered = make("b", { class: isAll ? "nbtrt-native" : "nbtrt-bad" }, `${isAll ? "✓" : "✗"} ${percent(fit.covered / fit.total)}`);
    const near = fit.covered ? [", on average ", make("b", {}, `${fit.ratio.toFixed(2)}×`), " from opt"] : [];
    const invitation = make("span", { class: "nbtrt-dim" }, "To see real calls here, make them inside nbtrt.record(model).");
    this.summary.replaceChildren(...(fit.total ? [covered, ` of ${fit.total.toLocaleString("en")} calls covered`, ...near] : [invitation]));
    const hidden = faults.filter((fault) => fault.profile !== selected || fault.row === null);
    this.elsewhere.replaceChildren(...hidden.map((fault) => make("div", { class: "nbtrt-note nbtrt-bad", role: "alert" }, `✗ Profile ${fault.profile}: ${fault.text}`)));
    if (this.others.querySelector(".nbtrt-faulty")) this.more.open = true;
  }

  send(row, fields, pause = 0) {
    const { profiles, selected } = this.state;
    const values = this.waiting.get(row) ?? {};
    for (const field of fields) values[field] = profiles[selected][row][field];
    this.waiting.set(row, values);
    clearTimeout(this.timer);
    if (pause) this.timer = setTimeout(() => this.flush(), pause);
    else this.flush();
  }

  flush() {
    for (const [row, values] of this.waiting) {
      this.model.send({ serial: ++this.serial, profile: this.state.selected, row, values });
    }
    this.waiting.clear();
  }
}

function render({ model, el }) {
  const editor = new Editor(model, el);
  model.on("change:state", () => editor.load());
  el.addEventListener("focusout", () => editor.flush()); // before a click on Rebuild can overtake it
  editor.load();
}

export default { render };
