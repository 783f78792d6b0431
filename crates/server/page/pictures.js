// The pictures that go with the next message: pasted, dropped or chosen.

const PICTURE_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} can't be read.`));
    reader.readAsDataURL(file);
  });
}

/** Shows each picture as a button that removes it. */
export class Attachments {
  /** Each is `{ name, url }`. */
  pictures = [];

  constructor(node) {
    this.node = node;
  }

  async addFiles(files) {
    for (const file of files) {
      // A file with no extension has no type, and the server goes by its bytes anyway.
      if (file.type && !PICTURE_TYPES.includes(file.type)) throw new Error(`${file.name} is not a PNG, JPEG, WebP or GIF file.`);
      const picture = { name: file.name, url: await dataUrl(file) };
      this.set([...this.pictures, picture]);
    }
  }

  set(pictures) {
    this.pictures = pictures;
    const button = (picture) =>
      element("button", [thumbnail(picture)], {
        type: "button",
        title: `Remove ${picture.name}`,
        onclick: () => this.set(this.pictures.filter((other) => other !== picture)),
      });
    this.node.replaceChildren(...pictures.map(button));
  }
}

function thumbnail({ name, url }) {
  return element("img", [], { src: url, alt: name });
}

/** A user's message as the API takes it. */
export function userMessage(text, pictures) {
  if (!pictures.length) return { role: "user", content: text };
  const parts = pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: text.trim() ? [...parts, { type: "text", text }] : parts };
}
