// Answers each text with its blocks of HTML. Its first message says that it is ready.
//
// This is a classic script, because Temml's small build is no module.

importScripts("../../vendor/temml/temml.min.js");

import("./convert.js").then(({ toBlocks }) => {
  self.onmessage = (/** @type {MessageEvent<string>} */ { data: text }) => {
    try {
      self.postMessage(toBlocks(text));
    } catch {
      self.postMessage(null);
    }
  };
  self.postMessage("ready");
}, reportError);
