// Uploading a picture, and downloading a walk.

import { element } from "./dom.js";

const UNREACHABLE = "The server cannot be reached, so try again when the connection is back.";

// This uses XMLHttpRequest, since fetch does not report an upload's progress. `signal` cancels it.
export function upload(file, query, onProgress, signal) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("POST", `upload?${new URLSearchParams(query)}`);
    request.upload.onprogress = ({ loaded, total }) => onProgress({ text: "Uploading…", share: loaded / total });
    request.upload.onload = () => onProgress({ text: "Reading the picture…" });
    request.onload = () => (request.status === 202 ? resolve() : reject(failure(request.status, request.responseText)));
    request.onerror = () => reject(new Error("The upload was cut off, so try it again."));
    request.onabort = request.onerror;
    signal.addEventListener("abort", () => request.abort());
    onProgress({ text: "Uploading…", share: 0 });
    request.send(file);
  });
}

export async function download(query, signal) {
  const unreachable = () => Promise.reject(new Error(UNREACHABLE));
  const response = await fetch(`walk.mp4?${new URLSearchParams(query)}`, { signal }).catch(unreachable);
  if (!response.ok) throw failure(response.status, await response.text());
  const video = await response.blob().catch(unreachable);
  const link = element("a", { href: URL.createObjectURL(video), download: "walk.mp4" });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

// A proxy answers with a page of HTML, which is of no use as a message.
function failure(status, text) {
  if (text && !text.trimStart().startsWith("<")) return new Error(text);
  return new Error(status === 413 ? "The file is too large for the proxy, so choose a smaller picture." : UNREACHABLE);
}
