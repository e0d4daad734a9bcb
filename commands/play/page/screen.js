// The pictures, the replay's progress, and the meters for the frame rate and the delay.

import { $, element, setText } from "./dom.js";

const inputTimes = new Map();
let shownTimes = [];
let drawing = Promise.resolve();
let replay;
let upload;

export function noteInput(id) {
  inputTimes.set(id, performance.now());
}

export function forgetInputs() {
  inputTimes.clear();
}

export function setAspect(width, height) {
  $("stage").style.setProperty("--aspect", width / height);
}

export function clearPicture() {
  $("generated").hidden = true;
  $("true-video").hidden = true;
  replay = undefined;
  showProgress();
}

export const hasPicture = () => !$("generated").hidden;

// Pictures are decoded in parallel and drawn in order. The promise is fulfilled once this one is drawn.
export function showPicture(message) {
  const images = Promise.all([message.image, message.truth].filter(Boolean).map(decoded));
  drawing = drawing
    .then(() => images)
    .then(([image, truth]) => show(message, image, truth))
    .catch(console.error);
  return drawing;
}

// `progress` has a `text` and perhaps a `share` from 0 to 1. It is undefined when the upload is over.
export function showUpload(progress) {
  upload = progress;
  showProgress();
}

async function decoded(source) {
  const image = element("img", { src: source });
  await image.decode();
  return image;
}

function draw(canvas, image) {
  if (canvas.width !== image.width || canvas.height !== image.height) {
    canvas.width = image.width;
    canvas.height = image.height;
  }
  canvas.getContext("2d").drawImage(image, 0, 0);
}

function show(message, image, truth) {
  draw($("picture"), image);
  if (truth) draw($("truth"), truth);
  $("generated").hidden = false;
  $("true-video").hidden = !truth;
  setText($("caption"), message.given ? "Starting picture" : "Generated");
  setAspect(image.width, image.height);
  replay = message.replay && {
    share: message.replay.seconds / message.replay.duration,
    text: `${message.replay.seconds.toFixed(1)} of ${message.replay.duration.toFixed(1)} s`,
  };
  showProgress();
  shownTimes.push(performance.now());
  // A key's release may arrive before the step that its press starts, so the picture can name a later input.
  for (const [id, time] of inputTimes) {
    if (id > message.input) break;
    $("delay").textContent = Math.round(performance.now() - time);
    inputTimes.delete(id);
  }
}

function showProgress() {
  const progress = upload ?? replay;
  const bar = $("progress").firstChild;
  $("progress").classList.toggle("shown", Boolean(progress));
  setText($("progress-text"), progress?.text ?? "");
  if (progress?.share === undefined) bar.removeAttribute("value");
  else bar.value = progress.share;
}

setInterval(() => {
  shownTimes = shownTimes.filter((time) => time > performance.now() - 1000);
  setText($("fps"), String(shownTimes.length));
}, 250);
