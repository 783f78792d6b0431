// Pictures. A chat holds only their names, so that saving it again as a reply grows does not write them again.

import { element, newId } from "./dom.js";
import { database, reportSaved, reportUnsaved } from "./storage.js";

/** @typedef {{id: string, name: string}} Picture */

const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
/** The server takes no larger file. */
const MAX_MIB = 40;

/**
 * The data URLs of the pictures that this page has used, by id.
 * @type {Map<string, string>}
 */
const urls = new Map();

/**
 * @param {File} file
 * @returns {Promise<Picture>}
 */
export async function readPicture(file) {
  // A file with no extension has no type, and the server goes by its bytes anyway.
  if (file.type && !TYPES.includes(file.type)) throw new Error(`${file.name} is not a PNG, JPEG, WebP or GIF file.`);
  if (file.size > MAX_MIB * 2 ** 20) throw new Error(`${file.name} is larger than ${MAX_MIB} MiB.`);
  const url = await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} can't be read.`));
    reader.readAsDataURL(file);
  });
  const picture = { id: newId(), name: file.name };
  urls.set(picture.id, url);
  await savePicture(picture);
  return picture;
}

/**
 * Stores a picture, unless it is stored already.
 * @param {Picture} picture
 */
export async function savePicture({ id }) {
  try {
    const stores = await database();
    if (urls.has(id) && !(await stores.count("pictures", id))) await stores.put("pictures", urls.get(id), id);
    reportSaved("your latest picture");
  } catch (error) {
    reportUnsaved("your latest picture", error);
  }
}

/**
 * @param {Picture} picture
 * @returns {Promise<string | undefined>}
 */
export async function pictureUrl({ id }) {
  if (!urls.has(id)) {
    const stored = await database().then((stores) => stores.get("pictures", id)).catch(() => null);
    if (typeof stored === "string" && stored.startsWith("data:")) urls.set(id, stored);
  }
  return urls.get(id);
}

/** @param {Picture[]} pictures */
export async function deletePictures(pictures) {
  for (const { id } of pictures) {
    urls.delete(id);
    // Where there is no database, there is nothing to delete.
    await database().then((stores) => stores.delete("pictures", id), () => {});
  }
}

/**
 * @param {Picture} picture
 * @returns {HTMLImageElement}
 */
export function thumbnail(picture) {
  const image = element("img", { alt: picture.name });
  pictureUrl(picture).then((url) => {
    if (url) image.src = url;
    else image.alt = `${picture.name} was not kept`;
  });
  return image;
}
