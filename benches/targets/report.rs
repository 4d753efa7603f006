//! The table of target against result, and the statistics behind it.

use std::fs;
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde_json::json;

#[derive(Serialize)]
struct Row {
    measure: String,
    target: String,
    result: String,
    /// Absent where a figure is only reported.
    met: Option<bool>,
}

pub struct Report {
    pub is_quick: bool,
    /// The curves of the chart.
    pub curves: Vec<(&'static str, Samples)>,
    rows: Vec<Row>,
    started: Instant,
}

/// Sorted.
#[derive(Clone, Serialize)]
pub struct Samples(pub Vec<f64>);

impl FromIterator<f64> for Samples {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        Self(values)
    }
}

impl Samples {
    /// By nearest rank.
    pub fn percentile(&self, percent: usize) -> f64 {
        self.0[(self.0.len() * percent).div_ceil(100) - 1]
    }

    pub fn median(&self) -> f64 {
        self.percentile(50)
    }
}

pub fn milliseconds(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}

pub fn mebibytes(kibibytes: u64) -> f64 {
    kibibytes as f64 / 1024.0
}

impl Report {
    pub fn new(is_quick: bool) -> Self {
        Self { is_quick, curves: Vec::new(), rows: Vec::new(), started: Instant::now() }
    }

    /// The full amount, or a fifth of it in a quick run.
    pub fn scaled(&self, amount: usize) -> usize {
        if self.is_quick { amount.div_ceil(5) } else { amount }
    }

    pub fn progress(&self, message: &str) {
        eprintln!("[{:>4} s] {message}", self.started.elapsed().as_secs());
    }

    pub fn row(&mut self, measure: &str, target: &str, result: String, met: Option<bool>) {
        self.progress(&format!("  {measure}: {result}"));
        self.rows.push(Row { measure: measure.into(), target: target.into(), result, met });
    }

    pub fn note(&mut self, measure: &str, result: String) {
        self.row(measure, "report", result, None);
    }

    /// A figure with a limit of its own.
    pub fn within(&mut self, measure: &str, limit: f64, value: f64, unit: &str, detail: &str) {
        let result =
            format!("{value:.2} {unit}{}{detail}", if detail.is_empty() { "" } else { ", " });
        self.row(measure, &format!("at most {limit} {unit}"), result, Some(value <= limit));
    }

    pub fn at_most(&mut self, measure: &str, limit: f64, [ours, baseline]: [f64; 2], unit: &str) {
        self.ratio(
            measure,
            &format!("at most {limit}x"),
            [ours, baseline],
            unit,
            ours <= limit * baseline,
        );
    }

    pub fn at_least(&mut self, measure: &str, limit: f64, [ours, baseline]: [f64; 2], unit: &str) {
        self.ratio(
            measure,
            &format!("at least {limit}x"),
            [ours, baseline],
            unit,
            ours >= limit * baseline,
        );
    }

    /// `rate` measures our side, 0, or the other. They take turns, so that the machine's moods hit
    /// both alike, until the median ratio is known to about 1%.
    pub fn alternated(
        &mut self,
        measure: &str,
        limit: f64,
        unit: &str,
        mut rate: impl FnMut(usize) -> f64,
    ) {
        let mut rounds = Vec::new();
        let [ratios, ours, theirs] = loop {
            rounds.extend(
                (0..10)
                    .map(|_| [0, 1, 1, 0].map(&mut rate))
                    .map(|[a, b, c, d]| [(a + d) / (b + c), (a + d) / 2.0, (b + c) / 2.0]),
            );
            let columns = [0, 1, 2]
                .map(|column| rounds.iter().map(|round| round[column]).collect::<Samples>());
            let spread =
                (columns[0].percentile(75) - columns[0].percentile(25)) / columns[0].median();
            if spread / (rounds.len() as f64).sqrt() < 0.01 || rounds.len() >= 60 {
                break columns;
            }
        };
        let [low, middle, high] = [25, 50, 75].map(|percent| ratios.percentile(percent));
        let result = format!(
            "{middle:.2}x, quartiles {low:.2} and {high:.2} ({:.1} against {:.1} {unit})",
            ours.median(),
            theirs.median()
        );
        self.row(measure, &format!("at least {limit}x"), result, Some(middle >= limit));
    }

    fn ratio(
        &mut self,
        measure: &str,
        target: &str,
        [ours, baseline]: [f64; 2],
        unit: &str,
        met: bool,
    ) {
        let result = format!("{:.2}x ({ours:.2} against {baseline:.2} {unit})", ours / baseline);
        self.row(measure, target, result, Some(met));
    }

    /// It fails if a target was missed.
    pub fn finish(self, folder: &Path) -> ExitCode {
        println!("\n| Measure | Target | Result | Met |\n| --- | --- | --- | --- |");
        for Row { measure, target, result, met } in &self.rows {
            let verdict = met.map_or("", |met| if met { "yes" } else { "**no**" });
            println!("| {measure} | {target} | {result} | {verdict} |");
        }
        let results = json!({"quick": self.is_quick, "rows": self.rows, "firstAnswerMilliseconds": self.curves});
        fs::write(folder.join("benchmarks.json"), format!("{results:#}\n")).unwrap();
        println!("\nWrote {}", folder.join("benchmarks.json").display());
        if !self.curves.is_empty() {
            crate::chart::draw(&self.curves, &folder.join("first-answer.svg")).unwrap();
            println!("Wrote {}", folder.join("first-answer.svg").display());
        }
        ExitCode::from(u8::from(self.rows.iter().any(|row| row.met == Some(false))))
    }
}
