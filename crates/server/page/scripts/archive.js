// All the chats. They live in memory, and are written through to the database, so the page also works without one.

import { Chat, isStoredChat } from "./chat.js";
import { newId } from "./dom.js";
import { notify } from "./notice.js";
import { deletePictures } from "./pictures.js";
import { database, NAMESPACE, reportSaved, reportUnsaved } from "./storage.js";

/** How often a reply is saved while it grows. */
const SAVE_INTERVAL_MS = 1000;

/** It sends `change` when the list changes, or when another tab has changed a chat. */
class Archive extends EventTarget {
  /** @type {Set<Chat>} */
  chats = new Set();
  /** How many stored chats are damaged, or come from a newer page. */
  unreadable = 0;
  /**
   * The pictures in the message box, which a chat that is deleted may have too.
   * @type {import("./pictures.js").Picture[]}
   */
  draftPictures = [];
  /**
   * The chats that differ from what is stored.
   * @type {Set<Chat>}
   */
  #unsaved = new Set();
  #hasFailed = false;
  /** The work on the database, which is done in order. */
  #queue = Promise.resolve();
  /** Each message is the id of a chat that was saved or deleted. */
  #otherTabs = new BroadcastChannel(NAMESPACE);

  async open() {
    this.#otherTabs.onmessage = ({ data: id }) => this.#inTurn(() => this.#reread(id));
    setInterval(() => this.#hasFailed || this.#save(), SAVE_INTERVAL_MS);
    document.addEventListener("visibilitychange", () => this.#save());
    addEventListener("beforeunload", (event) => {
      if (this.#hasFailed && this.#unsaved.size) event.preventDefault();
    });
    try {
      for (const record of await (await database()).getAll("chats")) {
        if (isStoredChat(record)) this.#restore(record);
        else this.unreadable += 1;
      }
    } catch (error) {
      reportUnsaved("your latest messages", error);
    }
  }

  /**
   * @param {string} id
   * @returns {Chat | undefined}
   */
  find(id) {
    return [...this.chats].find((chat) => chat.id === id);
  }

  /**
   * Lists a chat, and saves it whenever it changes.
   * @param {Chat} chat
   */
  keep(chat) {
    if (this.chats.has(chat)) return;
    this.chats.add(chat);
    chat.addEventListener("progress", () => this.chats.has(chat) && this.#unsaved.add(chat));
    chat.addEventListener("change", () => {
      if (!this.chats.has(chat)) return;
      this.#unsaved.add(chat);
      this.#save();
      this.#changed();
    });
  }

  /** @param {Chat} chat */
  async delete(chat) {
    this.#forget(chat);
    await this.#erase(chat.id, (stores) => stores.delete("chats", chat.id));
    await this.release(picturesOf(chat));
    // There may be room now for what could not be saved.
    await this.#save();
  }

  async deleteAll() {
    this.#forgetAll();
    await this.#erase(null, (stores) => Promise.all([stores.clear("chats"), stores.clear("pictures")]));
    await this.#save();
  }

  /**
   * Deletes those of these pictures that neither a chat nor the draft has.
   * @param {import("./pictures.js").Picture[]} pictures
   */
  async release(pictures) {
    const used = new Set([...this.draftPictures, ...[...this.chats].flatMap(picturesOf)].map((picture) => picture.id));
    await deletePictures(pictures.filter((picture) => !used.has(picture.id)));
  }

  /** @returns {Promise<void>} */
  #save() {
    return this.#inTurn(async () => {
      const hadFailed = this.#hasFailed;
      this.#hasFailed = false;
      for (const chat of [...this.#unsaved]) {
        if (!this.#unsaved.delete(chat)) continue;
        await this.#write(chat).catch((error) => {
          if (this.chats.has(chat)) this.#unsaved.add(chat);
          this.#hasFailed = true;
          reportUnsaved("your latest messages", error);
        });
      }
      if (hadFailed && !this.#hasFailed) reportSaved("your latest messages");
    });
  }

  /**
   * If another tab has saved the chat since this one read it, this tab's version becomes a chat of its own.
   * @param {Chat} chat
   */
  async #write(chat) {
    const transaction = (await database()).transaction("chats", "readwrite");
    const put = async () => {
      const stored = await transaction.store.get(chat.id);
      if (stored && stored.revision !== chat.revision) {
        chat.id = newId();
        if (isStoredChat(stored)) this.#restore(stored);
        this.#changed();
      }
      await transaction.store.put({ ...chat.toStored(), revision: chat.revision + 1 });
    };
    await Promise.all([put(), transaction.done]);
    chat.revision += 1;
    this.#otherTabs.postMessage(chat.id);
  }

  /**
   * @param {string | null} id The chat that goes, or `null` for all of them.
   * @param {(stores: any) => Promise<unknown>} erase
   * @returns {Promise<void>}
   */
  #erase(id, erase) {
    return this.#inTurn(async () => {
      // Where there is no database, there is nothing to delete.
      await database().then(erase, () => {});
      this.#otherTabs.postMessage(id);
    });
  }

  /**
   * Follows what another tab has done.
   * @param {string | null} id
   */
  async #reread(id) {
    if (id === null) return this.#forgetAll();
    const record = await (await database()).get("chats", id);
    const chat = this.find(id);
    if (chat && !record) this.#forget(chat);
    // What this tab has added is never replaced. Its next save notices the conflict.
    const isBusy = chat && (chat.running || this.#unsaved.has(chat));
    if (isBusy || !isStoredChat(record)) return;
    this.#restore(record);
    this.#changed();
  }

  /** @param {import("./chat.js").StoredChat} record */
  #restore(record) {
    const chat = this.find(record.id) ?? new Chat();
    chat.restore(record);
    this.keep(chat);
  }

  /** @param {Chat} chat */
  #forget(chat) {
    this.chats.delete(chat);
    this.#unsaved.delete(chat);
    chat.stop();
    this.#changed();
  }

  #forgetAll() {
    this.unreadable = 0;
    for (const chat of this.chats) this.#forget(chat);
    this.#changed();
  }

  /**
   * @param {() => Promise<void>} work
   * @returns {Promise<void>}
   */
  #inTurn(work) {
    this.#queue = this.#queue.then(work).catch((error) => notify("storage", `The browser's storage failed: ${error}`));
    return this.#queue;
  }

  #changed() {
    this.dispatchEvent(new Event("change"));
  }
}

/**
 * @param {Chat} chat
 * @returns {import("./pictures.js").Picture[]}
 */
function picturesOf(chat) {
  return chat.exchanges.flatMap((exchange) => exchange.pictures);
}

export const archive = new Archive();
