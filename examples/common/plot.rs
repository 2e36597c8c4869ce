//! A plot of losses by step.

use std::path::Path;

use plotters::prelude::*;

pub fn losses(path: &Path, title: &str, curves: &[(String, Vec<f64>)]) -> anyhow::Result<()> {
    let highest = curves.iter().flat_map(|(_, losses)| losses).copied().fold(f64::MIN_POSITIVE, f64::max);
    let steps = curves.iter().map(|(_, losses)| losses.len()).max().unwrap_or(1);
    let area = SVGBackend::new(path, (760, 440)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(title, ("sans-serif", 20))
        .margin(14)
        .x_label_area_size(40)
        .y_label_area_size(80)
        .build_cartesian_2d(0..steps, 0.0..highest * 1.05)?;
    chart.configure_mesh().light_line_style(TRANSPARENT).x_desc("step").y_desc("loss").draw()?;
    for (index, (name, losses)) in curves.iter().enumerate() {
        let style =
            HSLColor(index as f64 / curves.len() as f64, 0.75, [0.45, 0.3][index % 2]).stroke_width(2);
        let line = LineSeries::new(losses.iter().copied().enumerate().step_by(steps.div_ceil(200)), style);
        chart
            .draw_series(line)?
            .label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperRight)
        .background_style(WHITE.mix(0.9))
        .draw()?;
    Ok(area.present()?)
}
