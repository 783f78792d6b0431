//! Decides from paired runs whether a change is more than noise.

use std::fmt;

/// B against A, run for run.
pub(super) struct Comparison {
    medians: [f64; 2],
    /// B over A in each pair, as a change in percent, in the order of the runs.
    changes: Vec<f64>,
}

impl Comparison {
    /// `None` if a speed is zero, as it is for a phase that was left out.
    pub(super) fn new(a: &[f64], b: &[f64]) -> Option<Self> {
        let changes = a.iter().zip(b).map(|(a, b)| (b / a - 1.0) * 100.0).collect();
        if !a.iter().chain(b).all(|&speed| speed > 0.0) {
            return None;
        }
        Some(Self { medians: [median(a), median(b)], changes })
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b] = self.medians;
        write!(f, "A {a:.1} tok/s, B {b:.1} tok/s, paired change {:+.2}%", median(&self.changes))?;
        match median_interval(&self.changes) {
            None => write!(f, ": too few pairs to tell from noise")?,
            Some((low, high)) => {
                let verdict = match (low > 0.0, high < 0.0) {
                    (true, _) => "B is faster",
                    (_, true) => "B is slower",
                    _ => "within noise",
                };
                write!(f, " (95% interval {low:+.2}% to {high:+.2}%): {verdict}")?;
            }
        }
        write!(f, "\n  by pair:")?;
        self.changes.iter().try_for_each(|change| write!(f, " {change:+.2}%"))
    }
}

fn sorted(values: &[f64]) -> Vec<f64> {
    let mut values = values.to_vec();
    values.sort_by(f64::total_cmp);
    values
}

fn median(values: &[f64]) -> f64 {
    let values = sorted(values);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

/// The sign test's interval, which holds the true median at least 95% of the time. It assumes no
/// distribution, so a stalled run can't sway it. Fewer than six values have none.
fn median_interval(values: &[f64]) -> Option<(f64, f64)> {
    let (values, n) = (sorted(values), values.len());
    // The chances that exactly k, and that at most k, values lie below the median.
    let mut exactly = 0.5f64.powf(n as f64);
    let mut at_most = 0.0;
    let narrowest = (0..n).take_while(|&k| {
        at_most += exactly;
        exactly *= (n - k) as f64 / (k + 1) as f64;
        at_most <= 0.025
    });
    narrowest.last().map(|k| (values[k], values[n - 1 - k]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_has_the_ranks_of_the_binomial_tables() {
        let ranks = |n: u32| median_interval(&(1..=n).rev().map(f64::from).collect::<Vec<_>>());
        assert_eq!(ranks(5), None);
        assert_eq!(ranks(6), Some((1.0, 6.0)));
        assert_eq!(ranks(10), Some((2.0, 9.0)));
        assert_eq!(ranks(20), Some((6.0, 15.0)));
        assert_eq!(ranks(1000), Some((469.0, 532.0)));
    }

    #[test]
    fn pairing_sees_a_small_change_under_a_large_drift() {
        let a = [100.0, 150.0, 200.0, 250.0, 300.0, 350.0];
        let verdict = |b: [f64; 6]| Comparison::new(&a, &b).unwrap().to_string();
        assert!(verdict(a.map(|a| a * 1.01)).contains("B is faster"));
        assert!(verdict(a.map(|a| a * 0.99)).contains("B is slower"));
        assert!(verdict([101.0, 149.0, 202.0, 251.0, 303.0, 351.0]).contains("within noise"));
        assert!(Comparison::new(&[0.0], &[0.0]).is_none());
    }
}
