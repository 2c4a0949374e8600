// What the browser keeps for the page: the chats, the drafts, the pictures and the preferences.
//
// Each browser tab writes to a slot of its own in local storage, so no tab overwrites another. A reload comes back to its slot.
// A new tab takes over the newest slot that a closed tab left. If there is none, it starts from a copy of the newest.

const FIRST_RELEASE_NAMES = ["preferences", "chat", "chat-draft", "playground", "playground-draft"];
const NAMES = [...FIRST_RELEASE_NAMES, "chat-pictures", "playground-pictures"];

const keyOf = (slot, name) => `kobento:${slot}:${name}`;
const keysOf = (name) => Object.keys(localStorage).filter((key) => key.startsWith("kobento:") && key.endsWith(`:${name}`));
const firstReleaseKeyOf = (name) => `kobento-${name}`;
const newId = () => crypto.getRandomValues(new Uint32Array(2)).join("-"); // randomUUID needs HTTPS

class TabStorage {
  #values = {}; // as JSON, by name
  #slot = null; // a tab has none until it has something of its own to keep
  #owner = newId(); // a slot names its owner for as long as that page is open
  #isSaved = true;

  constructor() {
    const owner = (slot) => localStorage.getItem(keyOf(slot, "owner"));
    const time = (slot) => Number(localStorage.getItem(keyOf(slot, "time")));
    const slots = keysOf("time").map((key) => key.split(":")[1]);
    slots.sort((a, b) => time(b) - time(a));
    const own = slots.find((slot) => slot === sessionStorage.getItem("kobento-slot"));
    this.#slot = own ?? slots.find((slot) => !owner(slot)) ?? null;
    const source = this.#slot ?? slots[0];
    for (const name of NAMES) this.#values[name] = localStorage.getItem(keyOf(source, name));
    if (this.#slot) this.#attempt(() => this.#claim());

    const isOwner = () => owner(this.#slot) === this.#owner;
    const repair = () => {
      if (!this.#slot || (isOwner() && NAMES.every((name) => this.#isStored(name)))) return;
      if (owner(this.#slot) && !isOwner()) this.#slot = newId(); // a duplicate of this tab has taken it
      this.#save(NAMES);
    };
    addEventListener("storage", ({ key }) => key?.startsWith(keyOf(this.#slot, "")) && repair());
    addEventListener("pagehide", () => isOwner() && localStorage.removeItem(keyOf(this.#slot, "owner")));
    addEventListener("pageshow", ({ persisted }) => persisted && location.reload()); // another tab may have its slot by now
  }

  get(name) {
    return JSON.parse(this.#values[name]);
  }

  // Returns whether everything is saved.
  set(name, value) {
    const json = value === "" || value?.length === 0 ? null : JSON.stringify(value);
    if (json !== this.#values[name]) {
      this.#values[name] = json;
      this.#save(this.#slot && this.#isSaved ? [name] : NAMES);
    }
    return this.#isSaved;
  }

  // Erases the value from every slot. The other tabs that are open then save their own again.
  erase(name) {
    this.#values[name] = null;
    for (const key of [...keysOf(name), firstReleaseKeyOf(name)]) localStorage.removeItem(key);
    this.#save(NAMES);
  }

  #isStored(name) {
    return localStorage.getItem(keyOf(this.#slot, name)) === this.#values[name];
  }

  #claim() {
    sessionStorage.setItem("kobento-slot", this.#slot);
    localStorage.setItem(keyOf(this.#slot, "owner"), this.#owner);
  }

  #save(names) {
    this.#slot ??= newId();
    this.#attempt(() => {
      this.#claim();
      localStorage.setItem(keyOf(this.#slot, "time"), Date.now());
      for (const name of names) {
        if (this.#values[name] === null) localStorage.removeItem(keyOf(this.#slot, name));
        else localStorage.setItem(keyOf(this.#slot, name), this.#values[name]);
      }
    });
  }

  #attempt(write) {
    try {
      write();
      this.#isSaved = true;
    } catch {
      this.#isSaved = false;
    }
    document.documentElement.classList.toggle("unsaved", !this.#isSaved);
  }
}

// Under Kobento 0.1.0, Gradio kept a copy of every call in plain text. The names tell them from those of other Gradio apps.
for (const key of Object.keys(localStorage)) {
  const isOurHistory = key.startsWith("gradio:run-history:") && /"\/_(answer|load|on_clear|on_stop|shown)/.test(localStorage[key]);
  if (isOurHistory) localStorage.removeItem(key);
}

const storage = new TabStorage();

// Takes over the values that 0.1.0 stored, which Gradio has decrypted. They come in the order of their names.
function adopt(values) {
  FIRST_RELEASE_NAMES.forEach((name, index) => {
    if (values[index] === null) return;
    const value = name.endsWith("-draft") ? values[index][0] : values[index];
    const oldKey = firstReleaseKeyOf(name);
    const encrypted = localStorage.getItem(oldKey);
    localStorage.removeItem(oldKey); // first, since there may be no room for both
    if (storage.get(name) === null && !storage.set(name, value)) localStorage.setItem(oldKey, encrypted);
  });
}
