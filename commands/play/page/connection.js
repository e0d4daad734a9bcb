// The WebSocket to the server. It reconnects by itself, and notices when the network has gone silent.

const FULL = 4000;
const TAKEN_OVER = 4001;
const NO_ANSWER = 4002;
const SECONDS_TO_NOTICE = 3;
const SECONDS_TO_RECONNECT = 8;
const LONGEST_RETRY_MS = 2000;

export class Connection {
  // One of "connecting", "open", "lost", "full" and "refused". For the last two, `reason` is the server's.
  status = "connecting";
  reason = "";
  world;
  #socket;
  #greeted = false;
  #failures = 0;
  #silentSeconds = 0;
  #patience = SECONDS_TO_RECONNECT;

  constructor(onMessage, onStatus) {
    this.onMessage = onMessage;
    this.onStatus = onStatus;
    // The world's id is stored only between a page's end and its reload, so a duplicated tab gets a world of its own.
    this.world = sessionStorage.getItem("world") ?? "";
    sessionStorage.removeItem("world");
    addEventListener("pagehide", () => sessionStorage.setItem("world", this.world));
    addEventListener("pageshow", () => sessionStorage.removeItem("world"));
    setInterval(() => this.#watch(), 1000);
    this.#connect();
  }

  send(message) {
    if (this.#socket?.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify(message));
  }

  // An upload that makes progress shows that the network is alive, although it may hold up the pings.
  noteProgress() {
    this.#silentSeconds = 0;
  }

  // Returns a function that sends only while the current socket lasts.
  replier() {
    const socket = this.#socket;
    return (message) => socket === this.#socket && this.send(message);
  }

  #setStatus(status, reason = "") {
    if (status === this.status && reason === this.reason) return;
    this.status = status;
    this.reason = reason;
    this.onStatus();
  }

  #connect() {
    const address = new URL(`ws?world=${encodeURIComponent(this.world)}`, location.href);
    address.protocol = location.protocol.replace("http", "ws");
    this.#socket = new WebSocket(address);
    this.#socket.onmessage = (event) => this.#receive(JSON.parse(event.data));
    this.#socket.onclose = (event) => this.#closed(event.code);
    this.#silentSeconds = 0;
    this.#greeted = false;
  }

  #receive(message) {
    this.#silentSeconds = 0;
    if (message.type === "full") return this.#setStatus("full", message.text);
    if (message.type === "hello") {
      message.lostWorld = this.world !== "" && this.world !== message.world;
      this.world = message.world;
      this.#greeted = true;
      this.#failures = 0;
    }
    if (message.type !== "pong") this.onMessage(message);
    this.#setStatus("open");
  }

  // Counts unanswered pings and not time, since the timers of a hidden tab may fire only once a minute.
  #watch() {
    if (!this.#socket) return;
    if (this.#silentSeconds >= this.#patience) {
      if (!this.#greeted && this.#socket.readyState === WebSocket.OPEN) this.#patience *= 2; // A slow link.
      this.#socket.onmessage = null;
      this.#socket.onclose = null;
      this.#socket.close(NO_ANSWER);
      this.#closed(NO_ANSWER);
      return;
    }
    if (this.#silentSeconds >= SECONDS_TO_NOTICE) this.#setStatus("lost");
    this.#silentSeconds += 1;
    this.send({ type: "ping" });
  }

  async #closed(code) {
    this.#socket = undefined;
    if (code === TAKEN_OVER) this.world = "";
    if (code !== FULL) {
      this.#setStatus("lost");
      const reason = this.#greeted ? "" : await refusal();
      if (reason) {
        this.world = "";
        return this.#setStatus("refused", reason);
      }
    }
    setTimeout(() => this.#connect(), Math.min(250 * 2 ** this.#failures, LONGEST_RETRY_MS));
    this.#failures += 1;
  }
}

// Returns why the server refuses this page, as after a restart with a new token, or "" if it does not.
async function refusal() {
  try {
    const response = await fetch("check", { method: "POST", signal: AbortSignal.timeout(LONGEST_RETRY_MS) });
    return response.status === 403 ? await response.text() : "";
  } catch {
    return "";
  }
}
