// The model's keys, on the keyboard and as buttons. They go by position, so WASD is a cross on every layout.

import { $, element } from "./dom.js";

const PADS = {
  KeyW: { pad: "letters", place: "up" },
  KeyA: { pad: "letters", place: "left" },
  KeyS: { pad: "letters", place: "down" },
  KeyD: { pad: "letters", place: "right" },
  ArrowUp: { pad: "arrows", place: "up", cap: "↑" },
  ArrowLeft: { pad: "arrows", place: "left", cap: "←" },
  ArrowDown: { pad: "arrows", place: "down", cap: "↓" },
  ArrowRight: { pad: "arrows", place: "right", cap: "→" },
};

export class Keys {
  #keys = [];
  #held = new Map(); // From a keyboard's key or a pointer to the model's key, oldest first.

  constructor(onChange) {
    this.onChange = onChange;
    // These listen on the window, since a button can be gone by the time that its finger lifts.
    addEventListener("pointerup", (event) => this.#release(event.pointerId));
    addEventListener("pointercancel", (event) => this.#release(event.pointerId));
    addEventListener("keyup", (event) => this.#release(event.code));
    addEventListener("blur", () => this.releaseAll());
    addEventListener("contextmenu", (event) => {
      if ($("keys").contains(event.target)) event.preventDefault();
      else this.releaseAll();
    });
    document.addEventListener("visibilitychange", () => this.releaseAll());
  }

  get held() {
    return [...new Set(this.#held.values())];
  }

  build(keys) {
    this.#keys = keys;
    this.#held.clear();
    for (const group of $("keys").children) group.replaceChildren();
    for (const key of keys) this.#addButton(key);
    $("keys").hidden = !keys.length;
  }

  // Returns whether the event's key is one of the model's.
  pressFromKeyboard(event) {
    const key = this.#keys.find(({ codes }) => codes.includes(event.code));
    if (key) this.#press(event.code, key.id);
    return Boolean(key);
  }

  releaseAll() {
    if (!this.#held.size) return;
    this.#held.clear();
    this.#changed();
  }

  #addButton({ id, label, codes: [code = ""] }) {
    const { pad = "other-keys", place = "", cap = code.replace(/^(Key|Digit)/, "") } = PADS[code] ?? {};
    const keycap = element("kbd", {}, cap);
    const name = element("small", {}, label.replaceAll("_", " ").toLowerCase());
    const button = element("button", { className: place, value: id, title: label, tabIndex: -1 }, keycap, name);
    button.onpointerdown = (event) => {
      if (event.button !== 0 || button.disabled) return;
      button.setPointerCapture(event.pointerId);
      this.#press(event.pointerId, id);
    };
    $(pad).append(button);
    if (code.startsWith("Key")) showPrintedLetter(keycap, code);
  }

  #press(source, id) {
    if (this.#held.has(source)) return;
    this.#held.set(source, id);
    this.#changed();
  }

  #release(source) {
    if (this.#held.delete(source)) this.#changed();
  }

  #changed() {
    const held = this.held;
    for (const button of $("keys").querySelectorAll("button")) button.classList.toggle("on", held.includes(button.value));
    this.onChange();
  }
}

// Only some browsers tell the keyboard's layout. The others show QWERTY's letters.
async function showPrintedLetter(keycap, code) {
  const layout = await navigator.keyboard?.getLayoutMap?.().catch(() => undefined);
  if (layout?.has(code)) keycap.textContent = layout.get(code).toUpperCase();
}
