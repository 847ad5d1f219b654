//! Figures, and the lines of the table that hold them.

use std::fmt;

pub const HEADER: &str = "| Measure | swamp-sidecar | Litestream | Ratio | Floor | Target | Met |\n\
                          |---|--:|--:|--:|--:|---|---|";

#[derive(Clone, Copy)]
pub enum Unit {
    Seconds,
    Bytes,
    Count,
    /// Of one core, or of all attempts.
    Share,
}

#[derive(Clone, Copy)]
enum Target {
    /// At most this many times Litestream's figure.
    Ratio(f64),
    AtMost(f64),
    AtLeast(f64),
}

pub struct Line {
    measure: String,
    unit: Unit,
    ours: f64,
    theirs: Option<f64>,
    floor: Option<f64>,
    target: Option<Target>,
}

impl Line {
    pub fn new(measure: impl Into<String>, unit: Unit, ours: f64) -> Self {
        Self { measure: measure.into(), unit, ours, theirs: None, floor: None, target: None }
    }

    /// Our figure, then Litestream's.
    pub fn pair(measure: impl Into<String>, unit: Unit, [ours, theirs]: [f64; 2]) -> Self {
        Self { theirs: Some(theirs), ..Self::new(measure, unit, ours) }
    }

    pub fn floor(self, floor: f64) -> Self {
        Self { floor: Some(floor), ..self }
    }

    pub fn ratio_at_most(self, ratio: f64) -> Self {
        Self { target: Some(Target::Ratio(ratio)), ..self }
    }

    pub fn at_most(self, limit: f64) -> Self {
        Self { target: Some(Target::AtMost(limit)), ..self }
    }

    pub fn at_least(self, limit: f64) -> Self {
        Self { target: Some(Target::AtLeast(limit)), ..self }
    }
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let &Self { ref measure, unit, ours, theirs, floor, target } = self;
        let ratio = theirs
            .filter(|theirs| *theirs > 0.0)
            .map(|theirs| format!("{}×", rounded(ours / theirs)));
        let (target, is_met) = match target {
            Some(Target::Ratio(ratio)) => {
                (format!("≤ {ratio}×"), theirs.map(|theirs| ours <= theirs * ratio))
            }
            Some(Target::AtMost(limit)) => (format!("≤ {}", unit.show(limit)), Some(ours <= limit)),
            Some(Target::AtLeast(limit)) => {
                (format!("≥ {}", unit.show(limit)), Some(ours >= limit))
            }
            None => (String::new(), None),
        };
        let met = is_met.map_or("", |is_met| if is_met { "yes" } else { "**no**" });
        let [ours, theirs, floor] = [Some(ours), theirs, floor]
            .map(|figure| figure.map(|figure| unit.show(figure)).unwrap_or_default());
        write!(
            f,
            "| {measure} | {ours} | {theirs} | {} | {floor} | {target} | {met} |",
            ratio.unwrap_or_default()
        )
    }
}

impl Unit {
    pub fn show(self, figure: f64) -> String {
        let (scale, name) = match self {
            Self::Seconds if figure < 1.0 => (1e-3, " ms"),
            Self::Seconds => (1.0, " s"),
            Self::Bytes if figure < 1e6 => (1e3, " kB"),
            Self::Bytes if figure < 1e9 => (1e6, " MB"),
            Self::Bytes => (1e9, " GB"),
            Self::Count => (1.0, ""),
            Self::Share => (1e-2, "%"),
        };
        format!("{}{name}", rounded(figure / scale))
    }
}

/// To three significant digits, keeping a larger whole part.
fn rounded(figure: f64) -> f64 {
    if figure == 0.0 {
        return 0.0;
    }
    let scale = 10f64.powf((2.0 - figure.abs().log10().floor()).max(0.0));
    (figure * scale).round() / scale
}

pub fn median(samples: impl IntoIterator<Item = f64>) -> f64 {
    percentile(samples, 50)
}

/// By nearest rank.
pub fn percentile(samples: impl IntoIterator<Item = f64>, percent: usize) -> f64 {
    let mut samples: Vec<_> = samples.into_iter().collect();
    samples.sort_by(f64::total_cmp);
    samples[(samples.len() * percent).div_ceil(100) - 1]
}

/// The median of one figure of each program's samples.
pub fn medians<T>(samples: &[Vec<T>; 2], figure: impl Fn(&T) -> f64) -> [f64; 2] {
    samples.each_ref().map(|samples| median(samples.iter().map(&figure)))
}
