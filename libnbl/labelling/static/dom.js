// Elements are built from text nodes only, so that no name of a class or a file is ever read as markup.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function notify(text, isWarning = false) {
  Object.assign($("notice"), { textContent: text, className: isWarning ? "warning" : "" });
}

export const count = (number) => number.toLocaleString("en");
