// The page of `litloom play`. Whatever comes from the model or the user is set as text, never as markup.

const $ = (id) => document.getElementById(id);
const FULL = 4000, TAKEN_OVER = 4001, TOO_BIG = 1009;
const PADS = {
  KeyW: ["letters", "up", "W"], KeyA: ["letters", "left", "A"], KeyS: ["letters", "down", "S"], KeyD: ["letters", "right", "D"],
  ArrowUp: ["arrows", "up", "↑"], ArrowLeft: ["arrows", "left", "←"], ArrowDown: ["arrows", "down", "↓"], ArrowRight: ["arrows", "right", "→"],
};

// The world's id is stored only between a page's end and its reload, so a duplicated tab gets a world of its own.
let world = sessionStorage.getItem("world") ?? "";
sessionStorage.removeItem("world");
addEventListener("pagehide", () => sessionStorage.setItem("world", world));

let socket, model, state, connected = false, hasPicture = false, failures = 0;
let inputs = 0, shownAt = [], drawing = Promise.resolve();
const held = new Map(); // From a keyboard's key or a pointer to the model's key, oldest first.
const sentAt = new Map();

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function send(message) {
  if (connected) socket.send(JSON.stringify(message));
}

function showError(text) {
  $("error").firstChild.textContent = text;
  $("error").hidden = !text;
}

// The connection.

function connect() {
  const address = new URL(`ws?world=${encodeURIComponent(world)}`, location.href);
  address.protocol = location.protocol.replace("http", "ws");
  socket = new WebSocket(address);
  socket.onmessage = (event) => {
    const message = JSON.parse(event.data);
    ({ hello, state: setState, picture, error: () => showError(message.text) })[message.type](message);
  };
  socket.onclose = ({ code }) => {
    connected = false;
    if (code === TAKEN_OVER) world = "";
    if (code === TOO_BIG) showError("A message was too large for the server.");
    showStatus(code === FULL);
    setTimeout(connect, Math.min(250 * 2 ** failures++, 3000));
  };
}

function hello(message) {
  if (world && world !== message.world) showError("The server no longer had your world, so this is a new one.");
  else if (!model) showError("");
  hasPicture &&= world === message.world;
  [model, world, state, connected, failures] = [message, message.world, undefined, true, 0];
  $("name").textContent = model.name;
  buildKeys();
  buildSliders();
  $("starts").replaceChildren(...model.starts.map(({ image, episode }, start) =>
    element("button", { title: `Episode ${episode}`, onclick: () => command({ type: "reset", start }) },
      element("img", { src: image, alt: `Episode ${episode}` }))));
  $("prompt-form").hidden = !model.prompt_characters;
  $("prompt").maxLength = model.prompt_characters;
  $("tasks").replaceChildren(...model.tasks.map((value) => element("option", { value })));
  if (held.size) steer();
}

function command(message) {
  showError("");
  sentAt.clear();
  send(message);
}

function setState(next) {
  if (next.prompt !== state?.prompt) $("prompt").value = next.prompt;
  if (next.recording_is_full && !state?.recording_is_full) showError("The recording is full. Save it, and reset for a new one.");
  state = next;
  $("pause").textContent = state.paused ? "Go on" : "Pause";
  $("pause").classList.toggle("on", state.paused);
  $("replay").hidden = !state.can_replay;
  $("replay").classList.toggle("on", state.replaying);
  [...$("starts").children].forEach((button, start) => button.classList.toggle("on", start === state.start));
  sliders().forEach((slider, column) => slider.matches(":active") || setSlider(slider, state.values[column]));
  showStatus();
}

function showStatus(full = false) {
  for (const button of document.querySelectorAll(".buttons button")) button.disabled = !connected || !hasPicture;
  $("upload").disabled = !connected;
  $("status").textContent =
    full ? "Waiting for a free place…"
    : !connected ? "The connection is lost. Trying again…"
    : !hasPicture ? (model.starts.length ? "Starting…" : "Upload a picture to begin.")
    : state?.paused ? "Paused. P or the button goes on."
    : state?.replaying ? `Replaying the episode's recorded actions. ${model.sliders.length ? "Move a slider" : "Press a key"} to take over.`
    : model.keys.length ? "Hold a key or a button to move. The model draws every picture as you go."
    : model.sliders.length ? "Move a slider, and the model draws what the robot would do."
    : "This model takes no actions. It draws how the video might go on.";
}

// Pictures. Each is acknowledged once it is drawn, which a hidden tab does not do, so its world waits.

async function decoded(source) {
  const image = element("img", { src: source });
  await image.decode();
  return image;
}

function draw(canvas, image) {
  if (canvas.width !== image.width || canvas.height !== image.height) [canvas.width, canvas.height] = [image.width, image.height];
  canvas.getContext("2d").drawImage(image, 0, 0);
}

function picture(message) {
  const images = Promise.all([message.image, message.truth].filter(Boolean).map(decoded)), from = socket;
  drawing = drawing.then(() => images).then(([image, truth]) => {
    draw($("picture"), image);
    if (truth) draw($("truth"), truth);
    $("true-video").hidden = !truth;
    $("caption").textContent = message.given ? "Starting picture" : "Generated by the model";
    $("screens").style.setProperty("--aspect", image.width / image.height);
    $("screens").style.setProperty("--screens", truth ? 2 : 1);
    shownAt.push(performance.now());
    // A key's release may arrive before the step that its press starts, so the picture can name a later input.
    for (const [id, time] of sentAt) {
      if (id > message.input) break;
      $("delay").textContent = Math.round(performance.now() - time);
      sentAt.delete(id);
    }
    hasPicture = true;
    showStatus();
  }).catch(() => {}).then(() => requestAnimationFrame(() => from === socket && send({ type: "shown", number: message.number })));
}

setInterval(() => {
  shownAt = shownAt.filter((time) => time > performance.now() - 1000);
  $("fps").textContent = shownAt.length;
}, 250);

// Keys and sliders. The server gets their whole state, never single events.

function steer(extra = {}) {
  const keys = [...new Set(held.values())];
  for (const button of $("keys").querySelectorAll("button")) button.classList.toggle("on", keys.includes(button.value));
  inputs = Math.max(inputs + 1, Date.now()); // Ids keep rising after a reload.
  if (!state?.paused && (keys.length || extra.values)) sentAt.set(inputs, performance.now());
  send({ type: "input", id: inputs, keys, ...extra });
}

function press(source, id) {
  if (!held.has(source)) held.set(source, id), steer();
}

function release(source) {
  if (held.delete(source)) steer();
}

function buildKeys() {
  for (const group of $("keys").children) group.replaceChildren();
  for (const { id, label, codes: [code = ""] } of model.keys) {
    const [group, className, cap] = PADS[code] ?? ["other-keys", "", code.replace(/^(Key|Digit)/, "")];
    const button = element("button", { className, value: id, tabIndex: -1 },
      element("kbd", {}, cap), element("small", {}, label.replaceAll("_", " ").toLowerCase()));
    button.onpointerdown = (event) => (button.setPointerCapture(event.pointerId), press(event.pointerId, id));
    button.onlostpointercapture = (event) => release(event.pointerId);
    button.oncontextmenu = (event) => event.preventDefault();
    $(group).append(button);
  }
  $("keys").hidden = !model.keys.length;
}

const sliders = () => [...$("sliders").querySelectorAll("input")];

function setSlider(slider, value) {
  slider.value = value;
  slider.previousSibling.textContent = Number(Number(value).toPrecision(3));
}

function buildSliders() {
  $("sliders").replaceChildren(...model.sliders.map(({ name, low, high }) => {
    const slider = element("input", { type: "range", min: low, max: high, step: "any", disabled: low === high });
    slider.oninput = () => (setSlider(slider, slider.value), steer({ values: sliders().map((one) => Number(one.value)) }));
    const title = `From ${Number(low.toPrecision(3))} to ${Number(high.toPrecision(3))} in the training data`;
    return element("label", { title }, element("span", {}, name), element("output"), slider);
  }));
  $("actions").hidden = !model.sliders.length;
}

addEventListener("keydown", (event) => {
  if (!model || event.target === $("prompt") || event.ctrlKey || event.metaKey || event.altKey) return;
  const key = model.keys.find(({ codes }) => codes.includes(event.code));
  if (key) event.preventDefault(), press(event.code, key.id);
  else if (!event.repeat) ({ KeyP: $("pause"), KeyR: $("reset") })[event.code]?.click();
});
addEventListener("keyup", (event) => {
  if (held.has(event.code)) event.preventDefault(), release(event.code);
});
addEventListener("blur", () => [...held.keys()].forEach(release));

// Buttons.

async function request(path, options) {
  showError("");
  try {
    const response = await fetch(`${path}?world=${encodeURIComponent(world)}`, options);
    if (response.ok) return await response.blob();
    showError(await response.text());
  } catch {
    showError("The server cannot be reached.");
  }
}

$("error").lastChild.onclick = () => showError("");
$("pause").onclick = () => command({ type: "pause", paused: !state.paused });
$("reset").onclick = () => command({ type: "reset" });
$("replay").onclick = () => command({ type: "replay" });
$("upload").onclick = () => $("file").click();
$("file").onchange = async () => {
  const [file] = $("file").files;
  if (file?.size > model.upload_bytes) showError(`The file is larger than ${model.upload_bytes / 2 ** 20} MiB. Choose a smaller picture.`);
  else if (file) await request("upload", { method: "POST", body: file });
  $("file").value = "";
};
$("save").onclick = async () => {
  $("save").textContent = "Saving…";
  const video = await request("walk.mp4");
  $("save").textContent = "Save mp4";
  if (!video) return;
  const link = element("a", { href: URL.createObjectURL(video), download: "walk.mp4" });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
};
$("prompt-form").onsubmit = (event) => {
  event.preventDefault();
  command({ type: "prompt", text: $("prompt").value });
  $("prompt").blur();
};

connect();
