//! Draws every method's path down a curved valley and across a plateau, from real runs.
//!
//! ```sh
//! cargo run --release --example paths -- docs/paths.svg
//! ```

use fusestep::{AnyRule, Params, cpu};
use plotters::coord::Shift;
use plotters::prelude::*;

const STEPS: usize = 150;
const COLUMNS: usize = 6;

type Point = (f64, f64);

/// Each is drawn from −2 to 2 across and from −1 to 3 upwards, and has its minimum at (1, 1).
struct Landscape {
    name: &'static str,
    loss: fn(Point) -> f64,
    start: Point,
    levels: [f64; 4],
    colour: RGBColor,
}

const LANDSCAPES: [Landscape; 2] = [
    Landscape {
        name: "Down a curved valley",
        loss: |(x, y)| (1.0 - x).powi(2) + 10.0 * (y - x * x).powi(2),
        start: (-1.3, 2.6),
        levels: [0.2, 1.5, 6.0, 25.0],
        colour: RGBColor(200, 50, 40),
    },
    Landscape {
        name: "Across a plateau",
        loss: |(x, y)| 1.0 - (-((x - 1.0).powi(2) + 2.0 * (y - 1.0).powi(2)) / 2.0).exp(),
        start: (-1.7, -0.5),
        levels: [0.2, 0.6, 0.9, 0.99],
        colour: RGBColor(20, 90, 190),
    },
];

impl Landscape {
    fn path(&self, rule: AnyRule) -> fusestep::Result<Vec<Point>> {
        let mut optimizer = cpu::Optimizer::new(rule, &Params::vector(2))?;
        let (mut weights, mut points) = ([self.start.0 as f32, self.start.1 as f32], vec![self.start]);
        for step in 0..STEPS {
            let (x, y) = points[step];
            let gradient = [(1e-6, 0.0), (0.0, 1e-6)].map(|(dx, dy)| {
                (((self.loss)((x + dx, y + dy)) - (self.loss)((x - dx, y - dy))) / 2e-6) as f32
            });
            optimizer.step_vector(&mut weights, &gradient)?;
            points.push((weights[0].into(), weights[1].into()));
        }
        Ok(points)
    }

    /// The path with the lowest mean loss that stays in the picture, among rates that are powers of 2.
    fn best_path(&self, mut rule: AnyRule) -> fusestep::Result<(f64, Vec<Point>)> {
        let cost =
            |path: &[Point]| {
                path.iter()
                    .map(|&(x, y)| {
                        if x.abs() < 2.0 && (y - 1.0).abs() < 2.0 {
                            (self.loss)((x, y))
                        } else {
                            f64::INFINITY
                        }
                    })
                    .sum::<f64>()
            };
        let mut best = (0.0, vec![self.start; STEPS + 1]);
        for lr in (-12..=4).map(|power| 2f64.powi(power)) {
            *rule.lr_mut() = lr;
            let path = self.path(rule)?;
            if cost(&path) < cost(&best.1) {
                best = (lr, path);
            }
        }
        Ok(best)
    }

    fn draw(
        &self,
        area: &DrawingArea<SVGBackend<'_>, Shift>,
        name: &str,
        rule: AnyRule,
    ) -> anyhow::Result<()> {
        let (lr, mut path) = self.best_path(rule)?;
        let caption = format!("{name}, lr {lr:.0e}");
        let mut chart = ChartBuilder::on(area)
            .caption(caption, ("sans-serif", 13))
            .margin(4)
            .build_cartesian_2d(-2.0..2.0, -1.0..3.0)?;
        chart.plotting_area().fill(&RGBColor(246, 246, 246))?;
        for level in self.levels {
            // In both landscapes a column crosses the ground below a level once.
            let column = |x: f64| {
                let mut below = (0..=400)
                    .map(|row| f64::from(row) / 100.0 - 1.0)
                    .filter(|y| (self.loss)((x, *y)) < level);
                Some([(x, below.next()?), (x, below.next_back()?)])
            };
            let columns: Vec<_> =
                (0..=50).filter_map(|index| column(f64::from(index) / 12.5 - 2.0)).collect();
            let outline: Vec<_> =
                columns.iter().map(|ends| ends[0]).chain(columns.iter().rev().map(|ends| ends[1])).collect();
            chart.draw_series([Polygon::new(outline, BLACK.mix(0.07))])?;
        }
        path.dedup_by(|next, kept| f64::hypot(next.0 - kept.0, next.1 - kept.1) < 0.03);
        chart.draw_series([Cross::new((1.0, 1.0), 3, BLACK)])?;
        chart.draw_series(path.last().map(|end| Circle::new(*end, 3, self.colour.filled())))?;
        chart.draw_series(LineSeries::new(path, self.colour))?;
        Ok(())
    }
}

fn main() -> anyhow::Result<()> {
    let path = std::env::args().nth(1).unwrap_or_else(|| "paths.svg".to_owned());
    // Names with a hyphen are further options of a method that is drawn already.
    let methods: Vec<_> =
        AnyRule::presets().into_iter().filter(|(name, _)| !name.contains('-') && *name != "AdamW").collect();
    let rows = methods.len().div_ceil(COLUMNS);
    let root =
        SVGBackend::new(&path, (COLUMNS as u32 * 170, 2 * (rows as u32 * 160 + 40))).into_drawing_area();
    root.fill(&WHITE)?;
    for (half, landscape) in root.split_evenly((2, 1)).iter().zip(&LANDSCAPES) {
        let half = half.titled(&format!("{}, in {STEPS} steps", landscape.name), ("sans-serif", 22))?;
        for (area, (name, rule)) in half.split_evenly((rows, COLUMNS)).iter().zip(&methods) {
            landscape.draw(area, name, *rule)?;
        }
    }
    root.present()?;
    println!("Wrote {path}.");
    Ok(())
}
