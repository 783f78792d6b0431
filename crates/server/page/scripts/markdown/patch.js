// Updates nodes in place. Replacing them as a reply grows would lose a selection, a scroll position, or a click that
// has begun on a Copy button.

/**
 * Makes `node` look like `wanted`, whose parts it may take.
 * @param {ChildNode} node
 * @param {ChildNode} wanted
 */
export function patch(node, wanted) {
  if (node instanceof Text && wanted instanceof Text) {
    if (wanted.data.startsWith(node.data)) node.appendData(wanted.data.slice(node.length));
    else node.data = wanted.data;
  } else if (!node.cloneNode().isEqualNode(wanted.cloneNode())) {
    node.replaceWith(wanted);
  } else if (!(node instanceof HTMLButtonElement)) {
    // A button is left alone, since it may be saying "Copied".
    patchChildren(node, wanted);
  }
}

/**
 * @param {ChildNode} node
 * @param {ChildNode} wanted
 */
function patchChildren(node, wanted) {
  const [children, wantedChildren] = [[...node.childNodes], [...wanted.childNodes]];
  for (const [index, wantedChild] of wantedChildren.entries()) {
    if (!children[index]) node.appendChild(wantedChild);
    else if (!children[index].isEqualNode(wantedChild)) patch(children[index], wantedChild);
  }
  for (const child of children.slice(wantedChildren.length)) child.remove();
}
