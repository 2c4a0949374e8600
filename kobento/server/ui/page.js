// What the page does without the server.

// Gradio shows a bare "Error" for a reply that it doesn't expect. After a reload, the server asks for its key. After a failed
// fetch, Gradio says that the connection is lost, and reloads when it is back.
const plainFetch = window.fetch;
let refusalNotice = "";
window.fetch = async (...request) => {
  const reply = await plainFetch(...request);
  if (reply.status === 401) location.reload();
  if ([502, 503, 504].includes(reply.status)) throw new TypeError("A proxy can't reach the server.");
  if ([400, 413].includes(reply.status)) {
    const refusal = await reply.clone().json().catch(() => null); // a proxy's is no JSON
    const textContent = refusal?.error.message ?? "The message is too large to send.";
    refusalNotice = Object.assign(document.createElement("div"), { role: "alert", textContent }).outerHTML;
  }
  return reply;
};

async function signOut() {
  await fetch("sign-out", { method: "POST", headers: { "content-type": "application/json" } });
  location.reload();
}

const UNCHANGED = { model: "", compared_with: "", system_prompt: "", probabilities: false, markdown: false, moved: {} };

// Stores some changes to the preferences, and returns them all.
function keep(changes) {
  const preferences = { ...UNCHANGED, ...storage.get("preferences") };
  const changed = { ...preferences, ...changes };
  if (JSON.stringify(changed) !== JSON.stringify(preferences)) storage.set("preferences", changed);
  return changed;
}

// Replaces the moved sliders of the chosen model with what `change` makes of them.
function keepSliders(change) {
  const { model, moved } = keep({});
  return keep({ moved: { ...moved, [model]: change(moved[model]) } });
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page that came by plain HTTP from another machine has only the older way.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill, { once: true });
  document.execCommand("copy");
}

const chats = {}; // by name
const pictures = {}; // likewise

// This is the browser's half of chat.py's Chat. Every press goes through `#press`, and one is answered at a time.
class Chat {
  #name;
  #remembers;
  #trigger;
  #isBusy = false;
  #isSending = false; // a message of the chat has been sent, and the server has not accepted it yet
  #unsentPictures = [];
  #unsent = ""; // its text, which has left the box
  #turnsAtSend = 0;
  #unfolded = new Set();
  #isAtEnd = true;
  #scrollTop = 0;

  constructor(name, remembers, transcript, trigger, watch) {
    this.#name = name;
    this.#remembers = remembers;
    this.#trigger = trigger;
    transcript.addEventListener("click", ({ target }) => this.#onClick(target));
    transcript.onscroll = () => this.#onScroll(transcript);
    watch("value", () => this.#onChange(transcript));

    // Gradio's own events for Send and Enter come late, when the next letters may already be in the box.
    const tab = transcript.closest(".chat");
    tab.addEventListener("click", ({ target }) => target.matches(".send") && this.#send());
    tab.addEventListener("keypress", (event) => event.target === this.#box && this.#onKey(event));
    tab.addEventListener("input", ({ target }) => target === this.#box && this.#keepDraft());
  }

  keepTurns(turns) {
    storage.set(this.#name, turns);
    if (this.#isSending && turns.length > this.#turnsAtSend) {
      this.#isSending = false;
      this.#unsent = "";
      pictures[this.#name].detach(this.#unsentPictures);
      this.#keepDraft();
    }
  }

  // Ends a press, and puts a message that was refused back in its box. Returns the updates of Send and Stop.
  finish(turns) {
    this.keepTurns(turns);
    if (this.#unsent) {
      const draft = this.#draft;
      this.#unsent = "";
      this.#write(draft);
    }
    pictures[this.#name].prune(turns);
    this.#isSending = false;
    this.#isBusy = false;
    return [true, false].map((interactive) => ({ __type__: "update", interactive }));
  }

  // Returns the empty turns, transcript and notice. The Playground's box has a copy of its turn, so that goes too.
  clear() {
    storage.erase(this.#name);
    pictures[this.#name].clear();
    if (!this.#remembers) {
      this.#write("");
      storage.erase(`${this.#name}-draft`);
    }
    return [[], [], ""];
  }

  get #box() {
    return document.querySelector(`#${this.#name}-box textarea`);
  }

  get #draft() {
    return [this.#unsent, this.#box.value].filter(Boolean).join("\n");
  }

  #keepDraft() {
    storage.set(`${this.#name}-draft`, this.#draft);
  }

  #write(text) {
    this.#box.value = text;
    this.#box.dispatchEvent(new Event("input", { bubbles: true }));
  }

  // Enter sends a message. The Playground's prompts have several lines, so there it takes Shift too.
  #onKey(event) {
    if (event.key !== "Enter" || event.shiftKey === this.#remembers) return;
    event.preventDefault();
    this.#send();
  }

  // The text leaves the box before anything is awaited, so what is typed next is neither sent nor erased.
  async #send() {
    if (this.#isBusy) return;
    this.#isBusy = true;
    const text = this.#box.value;
    if (this.#remembers) {
      this.#unsent = text.trim() ? text : "";
      this.#write("");
      this.#box.focus();
    }
    const attached = await pictures[this.#name].attached();
    if (!text.trim() && !attached.length) {
      this.#isBusy = false;
      return;
    }
    this.#isSending = this.#remembers;
    this.#unsentPictures = attached;
    this.#turnsAtSend = storage.get(this.#name)?.length ?? 0;
    this.#press({ action: "send", text, attached });
  }

  #press(press) {
    this.#isBusy = true;
    this.#isAtEnd = true;
    this.#trigger("click", { ...press, urls: pictures[this.#name].urls });
  }

  async #onClick(target) {
    const fold = target.closest("details");
    if (target.matches("summary")) this.#unfolded[fold.open ? "delete" : "add"](fold.id);
    if (target.dataset.action && !this.#isBusy) this.#press({ ...target.dataset, text: fold?.querySelector("textarea").value ?? "" });
    if (target.dataset.copy) {
      await copy(JSON.parse(target.dataset.copy));
      target.classList.add("copied");
      setTimeout(() => target.classList.remove("copied"), 1500);
    }
  }

  // Only scrolling up leaves the end. The transcript may have grown since it was scrolled down.
  #onScroll({ scrollTop, scrollHeight, clientHeight }) {
    if (scrollHeight - scrollTop - clientHeight < 40) this.#isAtEnd = true;
    else if (scrollTop < this.#scrollTop) this.#isAtEnd = false;
    this.#scrollTop = scrollTop;
  }

  // When the transcript changes, what was unfolded stays so, an open edit keeps its text, and the end stays in view.
  #onChange(transcript) {
    for (const fold of transcript.querySelectorAll("details")) fold.open = this.#unfolded.has(fold.id);
    for (const box of transcript.querySelectorAll("details:not([open]) textarea")) box.value = box.defaultValue;
    requestAnimationFrame(() => this.#isAtEnd && transcript.scrollTo(0, transcript.scrollHeight));
  }
}
