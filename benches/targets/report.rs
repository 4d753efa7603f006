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
    /// The large cell's, or else the small one's, for kube-proxy to be compared with.
    pub first_answer: Option<Samples>,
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
        Self {
            is_quick,
            curves: Vec::new(),
            first_answer: None,
            rows: Vec::new(),
            started: Instant::now(),
        }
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
