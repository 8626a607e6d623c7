//! Speed-ups, as an SVG bar chart on a logarithmic axis.

use super::report::Row;
use crate::text::escape_xml;

const WIDTH: f64 = 760.0;
const LEFT: f64 = 300.0;
const RIGHT: f64 = WIDTH - 80.0;
const TOP: f64 = 60.0;
const PITCH: f64 = 26.0;

/// A bar for each comparison, a line for the range of its rounds, and a ring for the hardware.
pub fn svg(rows: &[Row]) -> String {
    let mut bars = Vec::new();
    for (row, versus) in rows.iter().filter_map(|row| Some((row, row.comparison.as_ref()?))) {
        for (cores, part) in versus.parts() {
            let cores = cores.map(|cores| format!(" ({cores})")).unwrap_or_default();
            bars.push((format!("{}: {}{cores}", row.provider, row.label()), versus, part));
        }
    }
    let ratios = || {
        bars.iter()
            .flat_map(|(_, versus, part)| part.range.into_iter().chain(versus.limit_speed_up()))
    };
    let low = ratios().fold(1.0, f64::min).log2().floor();
    let high = ratios().fold(2.0, f64::max).log2().ceil();
    let x = |ratio: f64| (LEFT + (RIGHT - LEFT) * (ratio.log2() - low) / (high - low)).round();
    let bottom = TOP + PITCH * bars.len() as f64;
    let other = escape_xml(bars.first().map_or("", |(_, versus, _)| &versus.provider));
    let height = bottom + 30.0;

    let mut parts = vec![
        format!(r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="13">"#),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
        format!(r#"<text x="12" y="24" font-size="16" font-weight="bold">Speed-up against {other}</text>"#),
        r#"<text x="12" y="43" fill="dimgray">Bar: median of paired rounds. Line: their range. Ring: bare hardware.</text>"#.into(),
    ];
    for ratio in (low as i32..=high as i32).map(|power| 2f64.powi(power)) {
        let (at, colour, baseline) =
            (x(ratio), if ratio == 1.0 { "black" } else { "gainsboro" }, bottom + 18.0);
        parts.push(format!(r#"<path d="M{at} {TOP}V{bottom}" stroke="{colour}"/>"#));
        parts
            .push(format!(r#"<text x="{at}" y="{baseline}" text-anchor="middle">{ratio}×</text>"#));
    }
    for (index, (label, versus, part)) in bars.iter().enumerate() {
        let (y, speed_up) = (TOP + PITCH * (index as f64 + 0.5), part.speed_up);
        let (label, baseline) = (escape_xml(label), y + 4.0);
        let ([from, to], colour) =
            (part.range.map(x), if speed_up >= 1.0 { "steelblue" } else { "chocolate" });
        parts.push(format!(r#"<text x="12" y="{baseline}">{label}</text>"#));
        parts.push(format!(
            r#"<path d="M{} {y}H{}" stroke="{colour}" stroke-width="16"/>"#,
            x(1.0),
            x(speed_up)
        ));
        parts.push(format!(r#"<path d="M{from} {y}H{to}" stroke="black"/>"#));
        parts.extend(versus.limit_speed_up().map(x).map(|at| {
            format!(r#"<circle cx="{at}" cy="{y}" r="4" fill="white" stroke="black"/>"#)
        }));
        parts.push(format!(
            r#"<text x="{}" y="{baseline}" text-anchor="end">{speed_up:.2}×</text>"#,
            WIDTH - 12.0
        ));
    }
    parts.join("\n") + "\n</svg>"
}
