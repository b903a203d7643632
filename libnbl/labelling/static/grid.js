// The batch as groups of tiles, and which of them are selected.

import { $, element } from "./dom.js";

export const isOpen = ({ answer, is_suspect: isSuspect }) =>
  isSuspect ? answer.status !== "checked" : !answer.label && answer.status !== "skipped";

// What confirming gives an image: a suspect keeps its label, and any other takes the guess.
export const proposal = (question) => (question.is_suspect ? question.answer.label : question.guess);

function caption(question) {
  const { answer, guess } = question;
  if (!isOpen(question)) return answer.label ? `✓ ${answer.label}` : "skipped";
  if (question.is_suspect) return `${answer.label}\nor ${guess}?`;
  return guess === null ? "" : `${guess}?`;
}

// Suspect labels come first, and then the guesses, the commonest first. Guesses that occur once share a group.
function grouped(questions) {
  const fresh = questions.filter((question) => !question.is_suspect);
  const byGuess = [...Map.groupBy(fresh.filter(({ guess }) => guess !== null), ({ guess }) => guess)]
    .map(([title, members]) => ({ title, questions: members }))
    .sort((a, b) => b.questions.length - a.questions.length);
  const lone = byGuess.filter((group) => group.questions.length === 1);
  const various = { title: "Various", questions: lone.flatMap((group) => group.questions), kind: "various" };
  return [
    { title: "Are these labels right?", questions: questions.filter((each) => each.is_suspect), kind: "suspects" },
    ...byGuess.filter((group) => !lone.includes(group)),
    ...(lone.length > 1 ? [various] : lone),
    { title: "No guesses yet: give each image its class", questions: fresh.filter(({ guess }) => guess === null) },
  ].filter((group) => group.questions.length);
}

export class Grid {
  questions = [];
  selected = [];
  isEnlarged = false;
  #groups = [];
  #tiles = new Map();

  constructor(onConfirm) {
    this.onConfirm = onConfirm;
  }

  get focus() {
    return this.selected.at(-1);
  }

  // The images in the focus's group that confirming would label.
  get confirmable() {
    return this.#confirmableIn(this.#groups.find((group) => group.questions.includes(this.focus)));
  }

  #confirmableIn(group) {
    return group?.questions.filter((question) => isOpen(question) && proposal(question)) ?? [];
  }

  showMessage(text) {
    if ($("groups").textContent === text) return;
    this.show([]);
    $("groups").append(element("p", {}, text));
  }

  show(questions) {
    this.#groups = grouped(questions);
    this.questions = this.#groups.flatMap((group) => group.questions);
    this.#tiles = new Map(this.questions.map((question) => [question, this.#tile(question)]));
    $("groups").replaceChildren(...this.#groups.map((group) => this.#section(group)));
    $("groups").scrollTop = 0;
    this.selected = [];
    this.advance();
  }

  #tile(question) {
    const image = element("img", { src: `image/${question.row}/small`, alt: question.name, draggable: false });
    const tile = element("div", { title: question.name }, image, element("span", { className: "label" }));
    tile.dataset.row = question.row;
    tile.onclick = (event) => {
      const others = this.selected.filter((each) => each !== question);
      if (event.shiftKey) return this.#extendTo(question);
      if (!event.ctrlKey && !event.metaKey) return this.select([question]);
      this.select(others.length && others.length < this.selected.length ? others : [...others, question]);
    };
    tile.ondblclick = () => this.enlarge(true);
    return tile;
  }

  #section(group) {
    const { title, kind = "" } = group;
    group.button = element("button", { onclick: () => this.onConfirm(this.#confirmableIn(group)) });
    group.section = element(
      "section",
      { className: kind },
      element("h2", {}, element("span", { className: "name", title }, title), group.button),
      element("div", { className: "tiles" }, ...group.questions.map((question) => this.#tiles.get(question))),
    );
    return group.section;
  }

  draw() {
    for (const [question, tile] of this.#tiles) {
      const state = isOpen(question) ? "open" : question.answer.label ? "answered" : "answered skipped";
      tile.className = `tile ${state} ${this.selected.includes(question) ? "selected" : ""}`;
      tile.lastChild.textContent = caption(question);
    }
    for (const group of this.#groups) {
      const left = this.#confirmableIn(group).length;
      group.section.classList.toggle("current", group.questions.includes(this.focus));
      const verb = group.kind === "suspects" ? "Keep" : "Confirm";
      Object.assign(group.button, { hidden: !left, textContent: left > 1 ? `${verb} ${left}` : verb });
    }
    const done = this.questions.filter((question) => !isOpen(question)).length;
    $("batch-count").textContent = this.questions.length ? `${done} of ${this.questions.length} in this batch` : "";
    $("batch-progress").value = done / (this.questions.length || 1);
    $("large").hidden = !(this.isEnlarged && this.focus);
    $("confirm").lastChild.textContent = $("large").hidden ? " Confirm group" : " Confirm image";
    if (!$("large").hidden) {
      const [image, text] = $("large").children;
      const source = `image/${this.focus.row}/large`;
      // A new element, so that the last picture is never shown with this one's guess.
      if (image.getAttribute("src") !== source) image.replaceWith(element("img", { src: source, alt: "" }));
      text.replaceChildren(element("strong", {}, caption(this.focus)), ` ${this.focus.name}`);
    }
  }

  enlarge(isEnlarged) {
    this.isEnlarged = isEnlarged;
    this.select(this.selected.slice(-1));
  }

  select(questions) {
    this.selected = questions;
    this.draw();
    // The whole group comes into view if it fits, since Enter confirms all of it.
    const tile = this.#tiles.get(this.focus);
    for (const each of [tile?.closest("section"), tile]) each?.scrollIntoView({ block: "nearest" });
  }

  // Goes to the next open image, finishing the present group first.
  advance() {
    const place = this.questions.indexOf(this.focus);
    const onward = [...this.questions.slice(place + 1), ...this.questions.slice(0, place + 1)].filter(isOpen);
    const group = this.#groups.find((each) => each.questions.includes(this.focus));
    const next = onward.find((question) => group?.questions.includes(question)) ?? onward[0] ?? this.focus;
    this.select(next ? [next] : this.questions.slice(0, 1));
  }

  move(key, shouldExtend) {
    if (!this.focus) return;
    const step = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 }[key];
    const isSideways = key === "ArrowLeft" || key === "ArrowRight";
    const next = isSideways ? this.questions[this.questions.indexOf(this.focus) + step] : this.#inNextLine(step);
    if (next) shouldExtend ? this.#extendTo(next) : this.select([next]);
  }

  #inNextLine(step) {
    const from = this.#tiles.get(this.focus).getBoundingClientRect();
    const distances = [...this.#tiles].flatMap(([question, tile]) => {
      const { top, left } = tile.getBoundingClientRect();
      const down = step * (top - from.top);
      return down > from.height / 2 ? [{ question, distance: 100 * down + Math.abs(left - from.left) }] : [];
    });
    return distances.sort((a, b) => a.distance - b.distance)[0]?.question;
  }

  #extendTo(question) {
    const [first, last] = [this.selected[0], question].map((each) => this.questions.indexOf(each));
    const span = this.questions.slice(Math.min(first, last), Math.max(first, last) + 1);
    this.select(first <= last ? span : span.reverse());
  }
}
