// Runs the race a frame at a time, and answers its buttons.

import { byId } from "./dom.js";
import { Race } from "./fusestep_web.js";
import { Plot } from "./plot.js";
import { makeRoster } from "./roster.js";

const LAST_STEP = 400;
const STEPS_A_SECOND = 60;
const MOST_STEPS_A_FRAME = 20;
// x, y, loss and padding.
const NUMBERS_A_RACER = 4;

class Track {
  #device;
  // Controls only leave orders, which run between frames: a `Race` takes one call at a time.
  #orders = new Set();
  #plot = new Plot(byId("plot"), (point) => this.#orders.add(() => this.#restart(point)));
  #roster;
  #start = { x: -0.3, y: 2.6 };
  #paused = false;
  #race;
  #racers = [];
  // For each racer, its point after every step.
  #trails = [];
  #saved;

  constructor(device) {
    this.#device = device;
    const order = (action) => () => void this.#orders.add(action);
    const restart = order(() => this.#restart(this.#start));
    this.#roster = makeRoster({ onChoice: order(() => this.#enter()), onRate: restart });
    byId("restart").onclick = restart;
    byId("save").onclick = order(() => this.#save());
    byId("restore").onclick = order(() => this.#restore());
    byId("pause").onclick = order(() => {
      this.#paused = !this.#paused;
      byId("pause").textContent = this.#paused ? "Resume" : "Pause";
    });
  }

  async run() {
    await this.#enter();
    for (let before = performance.now(); ; ) {
      const now = await new Promise(requestAnimationFrame);
      for (const order of this.#orders) {
        this.#orders.delete(order);
        await order();
      }
      const due = Math.min(Math.round(((now - before) / 1000) * STEPS_A_SECOND), MOST_STEPS_A_FRAME);
      if (due > 0) {
        before = now;
        await this.#advance(Math.min(due, LAST_STEP - this.#step));
      }
    }
  }

  get #step() {
    return this.#trails[0]?.length ?? 0;
  }

  // A checkpoint fits only the methods that it was saved with.
  async #enter() {
    this.#racers = this.#roster.filter((entry) => entry.chosen);
    this.#saved = undefined;
    byId("checkpoint").textContent = "";
    await this.#restart(this.#start);
  }

  async #restart(start) {
    const [names, old] = [this.#racers.map((racer) => racer.name), this.#race];
    this.#race = names.length > 0 ? await Race.start(this.#device, names, start.x, start.y) : undefined;
    old?.free();
    this.#start = start;
    this.#trails = names.map(() => []);
    this.#show();
  }

  async #advance(steps) {
    if (this.#paused || !this.#race || steps === 0) {
      return;
    }
    const numbers = await this.#race.advance(steps, this.#racers.map((racer) => racer.rate));
    for (let index = 0; index < numbers.length / NUMBERS_A_RACER; index++) {
      const [x, y, loss] = numbers.subarray(index * NUMBERS_A_RACER);
      this.#trails[index % this.#racers.length].push({ x, y, loss });
    }
    this.#show();
  }

  async #save() {
    if (this.#race) {
      this.#saved = { bytes: await this.#race.save(), start: this.#start, trails: structuredClone(this.#trails) };
      byId("checkpoint").textContent = `Step ${this.#step}, ${this.#saved.bytes.length} bytes`;
      this.#show();
    }
  }

  async #restore() {
    if (this.#saved) {
      await this.#race.restore(this.#saved.bytes);
      this.#start = this.#saved.start;
      this.#trails = structuredClone(this.#saved.trails);
      this.#show();
    }
  }

  #show() {
    byId("step").textContent = this.#step;
    byId("save").disabled = !this.#race;
    byId("restore").disabled = !this.#saved;
    this.#racers.forEach((racer, index) => racer.showLoss(this.#trails[index].at(-1)?.loss));
    this.#plot.draw(this.#start, this.#racers.map(({ colour }, index) => ({ colour, points: this.#trails[index] })));
  }
}

export const runRace = (device) => new Track(device).run();
