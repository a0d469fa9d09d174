"""One file for each value of `precision=`. Its name ends in its bits, and it defines `RECIPE`."""
