// Keeps the end of the conversation in view until the user scrolls up, and again once they scroll back.

import { $ } from "./dom.js";

/** Scrolling down to within this distance of the end resumes following, since the end moves as a reply grows. */
const NEAR_PX = 48;
/** Positions are rounded, so the end itself can seem this far away. */
const ROUNDING_PX = 2;

const scroller = $("#scroller");
let follows = true;
let lastTop = 0;
/** While a pointer is down the page keeps still, so that a button does not slide out from under a click. */
let isPressed = false;

export function followEnd() {
  setFollows(true);
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

/** @param {boolean} wanted */
export function setFollows(wanted) {
  follows = wanted;
  $("#latest").hidden = follows || distanceFromEnd() < NEAR_PX;
}

function keepUp() {
  if (follows && !isPressed) followEnd();
  else setFollows(follows);
}

/** @returns {number} */
function distanceFromEnd() {
  return scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
}

// Distance alone can't tell what the user wants: a growing reply or a growing message box also moves the end away.
scroller.onscroll = () => {
  const wentUp = scroller.scrollTop < lastTop;
  lastTop = scroller.scrollTop;
  setFollows(wentUp ? distanceFromEnd() <= ROUNDING_PX : follows || distanceFromEnd() < NEAR_PX);
};

scroller.addEventListener("pointerdown", (event) => {
  // A menu may open for any other button, and then no release is reported.
  isPressed = event.button === 0;
});
for (const type of ["pointerup", "pointercancel", "blur"]) {
  addEventListener(type, () => {
    if (isPressed) requestAnimationFrame(keepUp);
    isPressed = false;
  });
}

const sizes = new ResizeObserver(keepUp);
sizes.observe(scroller);
sizes.observe($("#turns"));
$("#latest").onclick = followEnd;
