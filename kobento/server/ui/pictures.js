// The pictures of one tab of the page. Turns name them by their ids, so that an update of a turn never carries one.

const LARGEST_KEPT_FILE = 300_000; // bytes; the browser's storage holds only a few megabytes
const LONGEST_SIDE = 1536; // pixels, to which a larger file is scaled down

const dataUrlOf = (blob) =>
  new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(blob);
  });

// Returns a large picture as a smaller JPEG. A file that the browser can't decode stays as it is, for the server to judge.
async function fitted(file) {
  const bitmap = file.size > LARGEST_KEPT_FILE && (await createImageBitmap(file).catch(() => null));
  if (!bitmap) return file;
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const canvas = new OffscreenCanvas(Math.ceil(bitmap.width * scale), Math.ceil(bitmap.height * scale));
  const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, canvas.width, canvas.height);
  pen.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas.convertToBlob({ type: "image/jpeg", quality: 0.9 });
}

class Pictures {
  #key;
  #tray;
  #style = document.head.appendChild(document.createElement("style"));
  #urls; // by id, which is also the name that a picture is saved under
  #attached; // the ids of those that wait in the tray for the next message
  #reading = Promise.resolve();

  // The tab around the tray takes pastes and drops, and has the button that opens the file chooser.
  constructor(name, tray) {
    const tab = tray.closest(".chat");
    this.#key = `${name}-pictures`;
    this.#tray = tray;
    ({ urls: this.#urls, attached: this.#attached } = storage.get(this.#key) ?? { urls: {}, attached: [] });
    this.#show();

    const chooser = Object.assign(document.createElement("input"), { type: "file", accept: "image/*", multiple: true });
    chooser.onchange = () => {
      this.#add([...chooser.files]);
      chooser.value = "";
    };
    const take = (event, files) => {
      if (!files.length) return;
      event.preventDefault();
      this.#add([...files]);
    };
    // Text that was copied from a document may come with a picture of itself.
    tab.addEventListener("paste", (event) => event.clipboardData.getData("text/plain") || take(event, event.clipboardData.files));
    tab.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
    tab.addEventListener("drop", (event) => take(event, event.dataTransfer.files));
    tab.addEventListener("click", ({ target }) => {
      const id = target.dataset.picture;
      if (target.matches(".attach")) chooser.click();
      else if (id && this.#tray.contains(target)) this.detach([id]);
      else if (id) Object.assign(document.createElement("a"), { href: this.#urls[id], download: id }).click();
    });
  }

  // Returns the ids in the tray, once the files that are being read have arrived there.
  async attached() {
    await this.#reading;
    return this.#attached;
  }

  get urls() {
    return this.#urls;
  }

  attach(ids) {
    this.#attached = ids;
    this.#save();
  }

  // Takes the pictures that have been sent out of the tray.
  detach(ids) {
    this.attach(this.#attached.filter((id) => !ids.includes(id)));
  }

  // Forgets the pictures that neither these turns nor the tray have.
  prune(turns) {
    const used = [...turns.flatMap((turn) => JSON.parse(turn).pictures ?? []), ...this.#attached];
    this.#urls = Object.fromEntries(Object.entries(this.#urls).filter(([id]) => used.includes(id)));
    this.#save();
  }

  clear() {
    this.#urls = {};
    this.#attached = [];
    storage.erase(this.#key);
    this.#show();
  }

  #add(files) {
    this.#reading = this.#reading.then(async () => {
      for (const file of files) {
        const blob = await fitted(file);
        const ending = blob.type.match(/^image\/([a-z]+)$/)?.[1] ?? "bin";
        const url = await dataUrlOf(new Blob([blob], { type: `image/${ending}` })).catch(() => null); // a folder has none
        if (!url) continue;
        const id = `picture-${newId()}.${ending}`;
        this.#urls[id] = url;
        this.attach([...this.#attached, id]);
        this.#tray.scrollLeft = this.#tray.scrollWidth;
      }
    });
  }

  #save() {
    storage.set(this.#key, Object.keys(this.#urls).length ? { urls: this.#urls, attached: this.#attached } : "");
    this.#show();
  }

  // A style sheet fills the thumbnails in, since Gradio replaces a transcript's elements at every update.
  #show() {
    const rules = Object.entries(this.#urls).map(([id, url]) => `[data-picture="${id}"] { --picture: url("${url}"); }`);
    this.#style.textContent = rules.join("\n");
    const thumbnails = this.#attached.map((id) => {
      const button = Object.assign(document.createElement("button"), { type: "button", ariaLabel: "Remove the picture" });
      button.dataset.picture = id;
      return button;
    });
    this.#tray.replaceChildren(...thumbnails);
  }
}
