// The box in which a class is found by its name, or a new one is typed.

import { $, element } from "./dom.js";

const MOST_MATCHES = 8;

// Calls `onChoose(name, isNew, shouldLabel)`, unless the box is closed with Escape.
// With `isAdding`, what is typed comes first as a new class, so that "car" does not become "cart".
export function findClass(classes, isAdding, onChoose) {
  let options = [];
  let chosen = 0;

  function choose(option, event) {
    $("finder").close();
    onChoose(option.name, option.isNew, !event.shiftKey);
  }

  function draw() {
    const items = options.map((option, place) => {
      const properties = { className: place === chosen ? "chosen" : "", onclick: (event) => choose(option, event) };
      return element("li", properties, option.isNew ? `New class: ${option.name}` : option.name);
    });
    $("matches").replaceChildren(...items);
  }

  function search() {
    const typed = $("query").value.trim().normalize();
    const sought = typed.toLowerCase();
    const rank = (name) => (name.toLowerCase() === sought ? -1 - (name === typed) : name.toLowerCase().indexOf(sought));
    const found = classes.filter((name) => name.toLowerCase().includes(sought)).sort((a, b) => rank(a) - rank(b));
    options = found.slice(0, isAdding && !typed ? 0 : MOST_MATCHES).map((name) => ({ name, isNew: false }));
    if (typed && !classes.includes(typed)) {
      const isKnown = options.some(({ name }) => rank(name) < 0);
      options.splice(isAdding && !isKnown ? 0 : options.length, 0, { name: typed, isNew: true });
    }
    chosen = 0;
    draw();
  }

  $("query").oninput = search;
  $("query").onkeydown = (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!options.length || event.isComposing || !(step || event.key === "Enter")) return;
    event.preventDefault();
    event.stopPropagation();
    if (!step) return choose(options[chosen], event);
    chosen = (chosen + step + options.length) % options.length;
    draw();
  };
  $("query").value = "";
  search();
  $("finder").showModal();
}
