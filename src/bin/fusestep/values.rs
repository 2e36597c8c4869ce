//! Parsers for the values of flags.

use fusestep::{AnyRule, Dtype, StateFormat};

/// A method under the name that chose it.
#[derive(Clone, Copy)]
pub struct Method {
    pub name: &'static str,
    pub rule: AnyRule,
}

impl Method {
    pub fn all() -> Vec<Self> {
        AnyRule::presets().into_iter().map(|(name, rule)| Self { name, rule }).collect()
    }
}

pub fn method(text: &str) -> fusestep::Result<Method> {
    let rule: AnyRule = text.parse()?;
    Ok(Method::all()
        .into_iter()
        .find(|method| method.rule == rule)
        .unwrap_or(Method { name: rule.name(), rule }))
}

fn named<T: std::fmt::Display + Copy>(text: &str, choices: [T; 3]) -> Result<T, String> {
    let found = choices.into_iter().find(|choice| choice.to_string().eq_ignore_ascii_case(text.trim()));
    found.ok_or_else(|| format!("choose from {}", choices.map(|choice| choice.to_string()).join(", ")))
}

pub fn dtype(text: &str) -> Result<Dtype, String> {
    let short = text.to_lowercase().replace("float", "f").replace("fp", "f");
    named(&short, [Dtype::F32, Dtype::Bf16, Dtype::F16])
}

pub fn state(text: &str) -> Result<StateFormat, String> {
    named(text, StateFormat::ALL)
}

/// A count such as `4096`, `1_000`, `1e6`, `1.5M` or `1G`, where K, M and G are powers of 1,024.
pub fn count(text: &str) -> Result<u64, String> {
    let digits = text.trim().replace('_', "").to_uppercase();
    let scaled = [("K", 10), ("M", 20), ("G", 30)]
        .into_iter()
        .find_map(|(suffix, shift)| Some((digits.strip_suffix(suffix)?, shift)));
    let (digits, shift) = scaled.unwrap_or((&digits, 0));
    let value = digits.parse::<f64>().map(|value| value * f64::from(1u32 << shift));
    match value {
        Ok(value) if value.fract() == 0.0 && (1.0..=fusestep::MAX_ELEMENTS as f64).contains(&value) => {
            Ok(value as u64)
        }
        _ => Err(
            "give a whole number from 1 to 1024G, such as 4096, 1e6 or 64M (K, M and G are powers of 1,024)"
                .into(),
        ),
    }
}
