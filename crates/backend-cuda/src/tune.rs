//! Overrides for a sweep.
pub(crate) fn get<T: std::str::FromStr>(name: &str, default: T) -> T {
    std::env::var(format!("T_{name}")).ok().and_then(|value| value.parse().ok()).unwrap_or(default)
}
