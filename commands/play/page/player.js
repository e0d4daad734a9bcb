// The page of `litloom play`. The server holds the state. The page shows it, and sends what the user wants.

import { Connection } from "./connection.js";
import { $, element, setText, showError } from "./dom.js";
import { download, upload } from "./files.js";
import { Keys } from "./keys.js";
import * as screen from "./screen.js";
import { Sliders } from "./sliders.js";

let model;
let state;
let lastInput = 0;
let uploadView; // The camera whose picture is being chosen, for a model of several.
let isUploading = false;
let isSaving = false;
let transfers = new AbortController();

const keys = new Keys(steer);
const sliders = new Sliders(steer);
const connection = new Connection(receive, connectionChanged);
const isOpen = () => connection.status === "open";
const canPlay = () => isOpen() && state !== undefined && screen.hasPicture();

// What the server sends.

function receive(message) {
  if (message.type === "hello") greet(message);
  else if (message.type === "state") setState(message);
  else if (message.type === "picture") showPicture(message);
  else if (message.type === "error") showError(message.text);
}

function connectionChanged() {
  if (!isOpen()) {
    keys.releaseAll();
    sliders.releaseAll();
    screen.forgetInputs();
  }
  if (connection.reason) showError(connection.reason);
  render();
}

function greet(hello) {
  if (connection.reason) showError("");
  if (hello.lostWorld) {
    showError("The server no longer had your world, so this is a new one.");
    screen.clearPicture();
  }
  // A transfer that began on the old connection may never end.
  transfers.abort();
  transfers = new AbortController();
  model = hello;
  state = undefined;
  $("name").textContent = model.name;
  if (model.size) screen.setAspect(model.size[1], model.size[0]);
  keys.build(model.keys);
  sliders.build(model.sliders);
  buildStarts();
  $("prompt-form").hidden = !model.prompt_characters;
  $("prompt").maxLength = model.prompt_characters;
  $("tasks").replaceChildren(...model.tasks.map((value) => element("option", { value })));
}

function buildStarts() {
  $("starts").replaceChildren(...model.starts.map(startButton));
  const choose = (view) => () => {
    uploadView = view;
    $("file").click();
  };
  const cameras = model.views.map((view) => element("button", { value: view, title: view, onclick: choose(view) }));
  const label = cameras.length ? "Upload all in one…" : "Upload a picture…";
  const button = element("button", { id: "upload", onclick: choose(undefined) }, label);
  if (cameras.length) button.title = "One picture of the model's own size, with the cameras tiled as in its videos";
  $("views").replaceChildren(...cameras);
  $("uploads").replaceChildren(button);
  $("start-from").hidden = false;
}

function startButton({ image, episode, held_out }, start) {
  const title = held_out ? `Episode ${episode}, held out from training` : `Episode ${episode}`;
  const caption = element("span", {}, element("b", {}, String(episode)));
  if (held_out) caption.append(" held out");
  const onclick = () => restart({ type: "reset", start });
  return element("button", { title, ariaLabel: title, onclick }, element("img", { src: image, alt: "" }), caption);
}

function setState(next) {
  if (next.prompt !== state?.prompt && (state || document.activeElement !== $("prompt"))) $("prompt").value = next.prompt;
  if (next.recording_is_full && !state?.recording_is_full) showError("The recording is full. Save it, and reset for a new one.");
  state = next;
  if (state.at_wall) screen.forgetInputs();
  sliders.show(state);
  render();
}

// A picture is acknowledged once it is drawn, which a hidden tab does not do, so its world waits.
async function showPicture(message) {
  const reply = connection.replier();
  const isFirst = !screen.hasPicture();
  await screen.showPicture(message);
  if (isFirst) render();
  requestAnimationFrame(() => reply({ type: "shown", number: message.number }));
}

// What the page shows.

function render() {
  const { text, isNotice = false } = status();
  setText($("status"), text);
  $("status").classList.toggle("notice", isNotice);
  document.body.classList.toggle("offline", !isOpen());
  for (const button of document.querySelectorAll(".buttons button, #keys button")) button.disabled = !canPlay();
  for (const button of document.querySelectorAll("aside button")) button.disabled = !isOpen();
  sliders.setEnabled(canPlay());
  if (state) renderState();
}

function renderState() {
  setText($("pause"), state.paused ? "Go on" : "Pause");
  $("pause").classList.toggle("on", state.paused);
  $("replay").hidden = !model.can_replay;
  $("replay").disabled ||= !state.can_replay;
  $("replay").classList.toggle("on", state.replaying);
  const saveLabel = state.walk_is_over ? "Save last" : "Save mp4";
  setText($("save"), isSaving ? "Saving…" : saveLabel);
  $("save").disabled ||= isSaving;
  for (const [start, button] of [...$("starts").children].entries()) button.ariaPressed = start === state.start;
  for (const button of $("views").children) {
    const verb = state.uploaded_views.includes(button.value) ? "✓ Replace" : "Upload";
    setText(button, `${verb} ${button.value.replace(/^observation\.(images?\.)?/, "")}…`);
  }
  for (const button of document.querySelectorAll("#upload, #views button")) button.disabled ||= isUploading;
  renderEmptyStage();
  renderPrompt();
}

// Without a picture, the buttons that upload one stand where it will be.
function renderEmptyStage() {
  const isEmpty = !screen.hasPicture() && !model.starts.length;
  const home = isEmpty ? $("empty") : $("start-from");
  $("empty").hidden = !isEmpty;
  $("start-from").hidden = isEmpty;
  if ($("uploads").parentNode !== home) home.append($("views"), $("uploads"));
}

function renderPrompt() {
  const inUse = state?.prompt ?? "";
  $("prompt-in-use").hidden = $("prompt").value === inUse;
  setText($("prompt-in-use"), inUse ? `In use: ${inUse}` : "No prompt is in use.");
}

function status() {
  const notice = (text) => ({ text, isNotice: true });
  if (connection.status === "refused") return notice("The server refuses this page. Open the new address that it printed.");
  if (connection.status === "full") return notice("Waiting for a free place…");
  if (connection.status === "lost") return notice("The connection is lost. Trying again…");
  if (!isOpen() || !state) return { text: "Connecting…" };
  if (!screen.hasPicture()) return { text: model.starts.length ? "Starting…" : "Upload a picture to begin." };
  if (state.paused) return { text: "Paused. Press Go on, or P." };
  if (state.replaying) {
    const how = model.sliders.length ? "Move a slider" : "Press a key";
    return { text: `Replaying the recorded actions. ${how} to take over.` };
  }
  if (state.at_wall) return notice("A wall is in the way. Turn, or step back.");
  if (state.is_far) return notice("You are far from the start. If the picture falls apart, go back or reset.");
  if (model.keys.length) return { text: "Hold a key or a button to move. The model waits when you let go." };
  if (model.sliders.length) return { text: "Move a slider to steer. The model waits when you let go." };
  return { text: "This model takes no actions. It draws how the video might go on." };
}

// What the user does.

// Sends the whole state of the keys, never single events. Returns the message's id.
function steer(values) {
  lastInput = Math.max(lastInput + 1, (state?.input ?? 0) + 1);
  if (!state?.paused && (keys.held.length || values)) screen.noteInput(lastInput);
  connection.send({ type: "input", id: lastInput, keys: keys.held, holding: sliders.isHeld, values });
  return lastInput;
}

function command(message) {
  showError("");
  screen.forgetInputs();
  connection.send(message);
}

// A restart drops a prompt that was refused, or typed and not sent.
function restart(message) {
  $("prompt").value = state?.prompt ?? "";
  renderPrompt();
  command(message);
}

// P and R go by their letters. A keyboard without Latin letters has them where QWERTY does.
function shortcut(event) {
  const isLatin = /^[ -~]$/.test(event.key);
  const letter = isLatin ? event.key.toLowerCase() : { KeyP: "p", KeyR: "r" }[event.code];
  if (letter === " " && event.target.matches("button")) return undefined;
  return { " ": $("pause"), p: $("pause"), r: $("reset") }[letter];
}

addEventListener("keydown", (event) => {
  if (event.metaKey) keys.releaseAll(); // macOS sends no keyup while Command is down.
  if (!canPlay() || event.target === $("prompt") || event.ctrlKey || event.metaKey || event.altKey) return;
  if (keys.pressFromKeyboard(event)) {
    event.preventDefault();
    if (event.target.matches("button")) event.target.blur();
    return;
  }
  const button = shortcut(event);
  if (button) event.preventDefault();
  if (!event.repeat) button?.click();
});

// A clicked button must not keep the focus, or Space and Enter would press it again.
addEventListener("click", (event) => {
  if (event.detail > 0) event.target.closest("button")?.blur();
}, { capture: true });

$("error").lastChild.onclick = () => showError("");
$("pause").onclick = () => command({ type: "pause", paused: !state.paused });
$("reset").onclick = () => restart({ type: "reset" });
$("replay").onclick = () => restart({ type: "replay" });
$("prompt").oninput = renderPrompt;

$("prompt-form").onsubmit = (event) => {
  event.preventDefault();
  command({ type: "prompt", text: $("prompt").value });
  $("prompt").blur();
};

$("file").onchange = async () => {
  const [file] = $("file").files;
  const query = uploadView === undefined ? { world: connection.world } : { world: connection.world, view: uploadView };
  $("file").value = "";
  if (!file) return;
  if (file.size > model.upload_bytes) return showError(model.too_many_bytes);
  const onProgress = (progress) => {
    connection.noteProgress();
    screen.showUpload(progress);
  };
  showError("");
  isUploading = true;
  render();
  try {
    await upload(file, query, onProgress, transfers.signal);
    $("prompt").value = state?.prompt ?? "";
  } catch (error) {
    showError(error.message);
  }
  isUploading = false;
  screen.showUpload(undefined);
  render();
};

$("save").onclick = async () => {
  showError("");
  isSaving = true;
  render();
  await download({ world: connection.world, walk: state.walk }, transfers.signal).catch((error) => showError(error.message));
  isSaving = false;
  render();
};
