//! How alike two vectors are, by the measure that the model was made for.

use serde::Deserialize;

const SHOWN_CHARACTERS: usize = 60;

/// Distances are negated, so that more is always more alike.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Similarity {
    #[default]
    Cosine,
    #[serde(alias = "dot_product")]
    Dot,
    Euclidean,
    Manhattan,
}

impl Similarity {
    /// That of every pair.
    pub fn table(self, sentences: &[String], vectors: &[Vec<f32>]) -> String {
        let heading: String = (1..=vectors.len()).map(|number| format!("{number:>7}")).collect();
        let rows = (1..).zip(sentences).zip(vectors).map(|((number, sentence), vector)| {
            let cells: String =
                vectors.iter().map(|other| format!(" {:6.3}", self.of(vector, other))).collect();
            let line = sentence.replace(char::is_control, " ");
            let ellipsis = if line.chars().count() > SHOWN_CHARACTERS { "..." } else { "" };
            format!("\n{number:>3}{cells}  {line:.SHOWN_CHARACTERS$}{ellipsis}")
        });
        format!("   {heading}{}", rows.collect::<String>())
    }

    fn of(self, a: &[f32], b: &[f32]) -> f64 {
        let sum =
            |term: fn(f64, f64) -> f64| a.iter().zip(b).map(|(&a, &b)| term(a.into(), b.into())).sum::<f64>();
        match self {
            Self::Cosine => {
                sum(|a, b| a * b) / (sum(|a, _| a * a) * sum(|_, b| b * b)).sqrt().max(f64::MIN_POSITIVE)
            }
            Self::Dot => sum(|a, b| a * b),
            Self::Euclidean => 0.0 - sum(|a, b| (a - b).powi(2)).sqrt(),
            Self::Manhattan => 0.0 - sum(|a, b| (a - b).abs()),
        }
    }
}
