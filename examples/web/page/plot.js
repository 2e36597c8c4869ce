// Draws the valley's contours, and paths over them.

const VIEW = { left: -2.4, right: 2.4, bottom: -0.8, top: 2.9 };
const MINIMUM = { x: 1, y: 1 };
const SIZE = { width: 1500, height: 1000 };
const BANDS = 15;
const [LOW, HIGH] = [[46, 84, 122], [13, 18, 32]];

// The twin of shaders/valley.wgsl, for the picture alone.
const loss = ({ x, y }) => 0.1 * (x - 1) ** 2 + (y - x * x) ** 2;

const toPixel = ({ x, y }) => [
  ((x - VIEW.left) / (VIEW.right - VIEW.left)) * SIZE.width,
  ((VIEW.top - y) / (VIEW.top - VIEW.bottom)) * SIZE.height,
];

const toPoint = (column, row) => ({
  x: VIEW.left + (column / SIZE.width) * (VIEW.right - VIEW.left),
  y: VIEW.top - (row / SIZE.height) * (VIEW.top - VIEW.bottom),
});

// Each contour is at about twice the loss of the one below.
const level = (column, row) => Math.log2(1 + loss(toPoint(column, row)) * 150);

function contours() {
  const image = new ImageData(SIZE.width, SIZE.height);
  for (let row = 0, at = 0; row < SIZE.height; row++) {
    for (let column = 0; column < SIZE.width; column++, at += 4) {
      const here = level(column, row);
      const slope = Math.hypot(level(column + 1, row) - here, level(column, row + 1) - here);
      const pixelsToLine = Math.abs(here - Math.max(1, Math.round(here))) / slope;
      const line = Math.max(0, 1 - pixelsToLine / 1.5);
      const height = Math.min(1, Math.floor(here) / BANDS);
      for (let channel = 0; channel < 3; channel++) {
        image.data[at + channel] = LOW[channel] + (HIGH[channel] - LOW[channel]) * height + 34 * line;
      }
      image.data[at + 3] = 255;
    }
  }
  return image;
}

export class Plot {
  #context;
  #contours = contours();

  constructor(canvas, onPick) {
    this.#context = Object.assign(canvas, SIZE).getContext("2d");
    canvas.onclick = ({ offsetX, offsetY }) =>
      onPick(toPoint((offsetX / canvas.clientWidth) * SIZE.width, (offsetY / canvas.clientHeight) * SIZE.height));
  }

  // Each trail has a colour and points.
  draw(start, trails) {
    this.#context.putImageData(this.#contours, 0, 0);
    this.#context.lineJoin = "round";
    for (const { colour, points } of trails) {
      this.#line(colour, [start, ...points].map(toPixel));
    }
    for (const { colour, points } of trails) {
      this.#dot(colour, points.at(-1) ?? start);
    }
    this.#dot("white", start);
    const [x, y] = toPixel(MINIMUM);
    this.#line("white", [[x - 14, y], [x + 14, y]]);
    this.#line("white", [[x, y - 14], [x, y + 14]]);
  }

  #line(colour, pixels) {
    const context = Object.assign(this.#context, { strokeStyle: colour, lineWidth: 4 });
    context.beginPath();
    // A method that diverges goes further than a canvas can draw.
    pixels.forEach((pixel) => context.lineTo(...pixel.map((at) => Math.max(-1e5, Math.min(at, 1e5)))));
    context.stroke();
  }

  #dot(colour, point) {
    const context = Object.assign(this.#context, { fillStyle: colour, strokeStyle: "#0d111a", lineWidth: 3 });
    context.beginPath();
    context.arc(...toPixel(point), 11, 0, 2 * Math.PI);
    context.fill();
    context.stroke();
  }
}
