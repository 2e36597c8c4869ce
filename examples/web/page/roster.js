// The controls of each method: whether it races, and at what learning rate.

import { byId, fromTemplate } from "./dom.js";
import { methods } from "./fusestep_web.js";

const FIRST_CHOICE = ["SGD", "Momentum", "Adagrad", "RMSprop", "Adam", "Lion"];
const COLOURS = ["#ffd166", "#ff7b72", "#c9a0ff", "#6ee7a8", "#6cc7ff", "#ff9bd6"];

// Powers of 10 that suit this valley.
const USUAL_RATE = -1.5;
const RATES = { Momentum: -1.8, Nesterov: -1.8, Adagrad: -0.5, RMSprop: -2, Adadelta: 0.7, Adam: -1, Lion: -2 };

class Entry {
  #choice = fromTemplate("method");
  #row = fromTemplate("racer");
  #checkbox = this.#choice.querySelector("input");
  #slider = this.#row.querySelector("input");

  constructor(name, index, { onChoice, onRate }) {
    this.name = name;
    this.colour = COLOURS[FIRST_CHOICE.indexOf(name)] ?? `oklch(80% 0.14 ${index * 137.5})`;
    for (const element of [this.#choice, this.#row]) {
      element.dataset.method = name;
      element.style.setProperty("--colour", this.colour);
    }
    this.#choice.append(name);
    this.#row.querySelector("th").textContent = name;
    this.#checkbox.checked = FIRST_CHOICE.includes(name);
    this.#slider.value = RATES[name] ?? USUAL_RATE;
    this.#slider.ariaLabel = `Learning rate of ${name}`;

    this.#checkbox.onchange = onChoice;
    this.#slider.onchange = onRate;
    this.#checkbox.oninput = this.#slider.oninput = () => this.#showSettings();
    this.#showSettings();
    byId("methods").append(this.#choice);
    byId("racers").append(this.#row);
  }

  get chosen() {
    return this.#checkbox.checked;
  }

  get rate() {
    return Number((10 ** this.#slider.valueAsNumber).toPrecision(2));
  }

  showLoss(loss) {
    const text = loss === undefined ? "" : loss < 1e6 ? loss.toExponential(1) : "diverged";
    this.#row.querySelector(".loss").textContent = text;
  }

  #showSettings() {
    this.#row.hidden = !this.chosen;
    this.#row.querySelector(".rate").textContent = this.#slider.ariaValueText = this.rate;
  }
}

export const makeRoster = (listeners) => methods().map((name, index) => new Entry(name, index, listeners));
