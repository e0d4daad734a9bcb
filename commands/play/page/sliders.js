// A slider for each number of an action. The server is told only of the one that moved.
//
// A native slider jumps to a finger that only wants to scroll. On a touch screen the inputs therefore ignore the
// pointer, and their rows handle it: a sideways drag or a tap sets the value, and an upright swipe scrolls.

import { $, element, setText } from "./dom.js";

const DRAG_PIXELS = 8;
const GRAB_PIXELS = 24;

class Slider {
  value = 0;
  editedAt = 0; // The id of the input message with the latest edit.
  drag;

  constructor(description, onMove, onHold) {
    const { name, low, high, minimum, maximum } = description;
    this.description = description;
    this.onMove = onMove;
    this.onHold = onHold;
    // Three digits of the range's width, or of the value where there is no width.
    const magnitude = Math.floor(Math.log10(maximum - minimum || Math.abs(low) || 1));
    this.decimals = Math.min(Math.max(2 - magnitude, 0), 8);
    this.output = element("output", { ariaLive: "off" });
    this.input = element("input", { type: "range", min: minimum, max: maximum, step: "any", ariaLabel: name });
    this.input.oninput = () => this.#move(Number(this.input.value));
    this.track = element("div", { className: "track" }, this.input);
    this.track.onpointerdown = (event) => this.#down(event);
    this.track.onclick = (event) => this.#click(event);
    const trained = (value) => `${(100 * (value - minimum)) / (maximum - minimum || 1)}%`;
    this.track.style.setProperty("--low", trained(low));
    this.track.style.setProperty("--high", minimum === maximum ? "100%" : trained(high));
    const heading = element("div", {}, element("span", {}, name), this.output);
    const end = (value) => element("small", {}, this.#format(value));
    const title = `From ${this.#format(low)} to ${this.#format(high)} in the training data`;
    this.row = element("div", { className: "slider", title }, heading, end(minimum), this.track, end(maximum));
  }

  get isHeld() {
    return Boolean(this.drag?.active);
  }

  setEnabled(enabled) {
    this.input.disabled = !enabled || this.description.minimum === this.description.maximum;
  }

  show(value) {
    const isOutside = value < this.description.low || value > this.description.high;
    this.value = value;
    this.input.value = value;
    this.input.ariaValueText = this.#format(value);
    setText(this.output, this.#format(value));
    this.output.classList.toggle("outside", isOutside);
    this.output.title = isOutside ? "Outside the range of the training data" : "";
  }

  pointerMove(event) {
    const drag = this.drag;
    if (drag?.pointerId !== event.pointerId || drag.isNative) return;
    const across = Math.abs(event.clientX - drag.x);
    if (!drag.active && (across < DRAG_PIXELS || across < 2 * Math.abs(event.clientY - drag.y))) return;
    drag.active = true;
    this.#move(this.#valueAt(event.clientX - drag.offset));
  }

  letGo() {
    const wasHeld = this.isHeld;
    this.wasDragged = wasHeld;
    this.drag = undefined;
    if (wasHeld) this.onHold();
  }

  #format(value) {
    const text = value.toFixed(this.decimals);
    return Number(text) === 0 ? text.replace("-", "") : text.replace("-", "−");
  }

  #move(value) {
    this.show(value);
    this.onMove(this);
  }

  // The left end of the thumb's travel and its length, in pixels. The thumb is a circle as high as `--thumb`.
  #travel() {
    const box = this.input.getBoundingClientRect();
    const thumb = parseFloat(getComputedStyle(this.input).getPropertyValue("--thumb"));
    return { left: box.left + thumb / 2, length: box.width - thumb };
  }

  #valueAt(x) {
    const { minimum, maximum } = this.description;
    const { left, length } = this.#travel();
    const share = Math.min(Math.max((x - left) / length, 0), 1);
    return minimum + share * (maximum - minimum);
  }

  #down(event) {
    if (this.input.disabled || event.button !== 0 || this.drag) return;
    const { minimum, maximum } = this.description;
    const { left, length } = this.#travel();
    const fromThumb = event.clientX - left - (length * (this.value - minimum)) / (maximum - minimum);
    const isNative = event.target === this.input;
    const offset = Math.abs(fromThumb) < GRAB_PIXELS ? fromThumb : 0;
    this.drag = { pointerId: event.pointerId, x: event.clientX, y: event.clientY, offset, isNative, active: isNative };
    if (isNative) this.onHold();
  }

  // The browser sends no click for a touch that scrolls the list, or that stops its scrolling.
  #click(event) {
    if (!this.input.disabled && !this.wasDragged && event.target !== this.input) this.#move(this.#valueAt(event.clientX));
  }
}

export class Sliders {
  #sliders = [];

  // `onChange(values)` sends an input and returns its id. `values` has null for each slider that has not moved.
  constructor(onChange) {
    this.onChange = onChange;
    const lift = (event) => this.#sliders.find((slider) => slider.drag?.pointerId === event.pointerId)?.letGo();
    addEventListener("pointermove", (event) => this.#sliders.forEach((slider) => slider.pointerMove(event)));
    addEventListener("pointerup", lift);
    addEventListener("pointercancel", lift);
    addEventListener("blur", () => this.releaseAll());
  }

  get isHeld() {
    return this.#sliders.some((slider) => slider.isHeld);
  }

  build(descriptions) {
    const onMove = (moved) => {
      moved.editedAt = this.onChange(this.#sliders.map((slider) => (slider === moved ? slider.value : null)));
    };
    this.#sliders = descriptions.map((description) => new Slider(description, onMove, () => this.onChange()));
    const busy = this.#sliders.filter((slider) => !slider.description.moves_little).map((slider) => slider.row);
    const calm = this.#sliders.filter((slider) => slider.description.moves_little).map((slider) => slider.row);
    if (calm.length) calm.unshift(element("h3", {}, "These move little within an episode"));
    $("sliders").replaceChildren(...busy, ...calm);
    $("actions").hidden = !descriptions.length;
  }

  // Shows the server's values, except where it has not yet seen the latest edit.
  show({ values, input }) {
    this.#sliders.forEach((slider, column) => {
      if (!slider.isHeld && slider.editedAt <= input) slider.show(values[column]);
    });
  }

  setEnabled(enabled) {
    for (const slider of this.#sliders) slider.setEnabled(enabled);
  }

  releaseAll() {
    for (const slider of this.#sliders) slider.letGo();
  }
}
