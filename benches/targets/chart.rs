//! A new backend's first answer, as one cumulative curve for us and one for each mode of kube-proxy.

use std::error::Error;
use std::path::Path;

use plotters::prelude::*;

use crate::report::Samples;

/// Told apart by people who confuse red and green, too.
const COLOURS: [RGBColor; 3] =
    [RGBColor(0, 114, 178), RGBColor(230, 159, 0), RGBColor(204, 121, 167)];

pub fn draw(curves: &[(&str, Samples)], path: &Path) -> Result<(), Box<dyn Error>> {
    let all: Samples = curves.iter().flat_map(|(_, samples)| samples.0.clone()).collect();
    let area = SVGBackend::new(path, (760, 380)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(
            "From an EndpointSlice write to the new backend's first answer, 2,000 Services",
            ("sans-serif", 19),
        )
        .margin(14)
        .x_label_area_size(44)
        .y_label_area_size(56)
        .build_cartesian_2d(
            (all.0[0].min(1.0)..all.percentile(100) * 1.2).log_scale(),
            0.0..100.0,
        )?;
    chart
        .configure_mesh()
        .x_desc("milliseconds")
        .y_desc("writes, %")
        .label_style(("sans-serif", 15))
        .x_label_formatter(&|value| format!("{value:.0}"))
        .y_label_formatter(&|value| format!("{value:.0}"))
        .light_line_style(WHITE)
        .draw()?;
    for ((name, samples), colour) in curves.iter().zip(COLOURS) {
        let points = (1..=100).map(|percent| (samples.percentile(percent), percent as f64));
        chart
            .draw_series(LineSeries::new(points, colour.stroke_width(2)))?
            .label(format!(
                "{name}: p50 {:.1}, p99 {:.1}",
                samples.median(),
                samples.percentile(99)
            ))
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(3)));
    }
    let mut legend = chart.configure_series_labels();
    legend
        .position(SeriesLabelPosition::LowerRight)
        .label_font(("sans-serif", 15))
        .background_style(WHITE)
        .draw()?;
    Ok(area.present()?)
}
