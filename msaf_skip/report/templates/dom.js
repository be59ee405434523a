// Helpers for every script. The scripts are concatenated, because a file: page cannot load modules.
"use strict";

const query = (selector, root = document) => root.querySelector(selector);
const queryAll = (selector, root = document) => [...root.querySelectorAll(selector)];
const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);
const getStart = (sectionElement) => Number(sectionElement.dataset.start);
const getEnd = (sectionElement) => Number(sectionElement.dataset.end);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const findMinIndex = (values) => values.indexOf(Math.min(...values));

const article = query("#song");

// Minutes, seconds and tenths, such as 1:04.5.
function formatTime(seconds) {
  const tenths = Math.round(seconds * 10);
  return `${Math.floor(tenths / 600)}:${((tenths % 600) / 10).toFixed(1).padStart(4, "0")}`;
}

// Roving tabindex: Tab stops once in a group of controls, and the arrow keys move within it.
function setTabStop(element, group) {
  for (const member of group) if (member.tabIndex === 0) member.tabIndex = -1;
  if (element) element.tabIndex = 0;
}

function focusAndScroll(element) {
  element?.focus({ preventScroll: true });
  element?.scrollIntoView();
}

function focusAndSelect(input) {
  input.focus();
  input.select();
}

// Call `onConfirm` only if the user confirms. Unlike window.confirm, this does not block the player.
function requestConfirmation(question, buttonText, onConfirm) {
  const dialog = query("#confirmation");
  query("p", dialog).textContent = question;
  Object.assign(query("#confirm"), { textContent: buttonText, onclick: onConfirm });
  dialog.showModal();
}
