//! Shorthands for Prometheus metrics.

use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};

/// Label values are static, so no object's name can end up in one.
pub type Labels<const N: usize> = [(&'static str, &'static str); N];
pub type Counters<const N: usize> = Family<Labels<N>, Counter>;
pub type Gauges<const N: usize> = Family<Labels<N>, Gauge>;

pub fn register<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

/// For times from a tenth of a millisecond to ten seconds.
pub fn durations() -> Histogram {
    Histogram::new([
        0.0001, 0.00025, 0.0005, 0.001, 0.0015, 0.002, 0.003, 0.004, 0.005, 0.0075, 0.01, 0.025,
        0.05, 0.075, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0,
    ])
}

pub fn encode(registry: &Registry) -> String {
    let mut text = String::new();
    prometheus_text::encode(&mut text, registry).expect("writing to a string cannot fail");
    text
}

/// Sets a gauge for each variant of an enum, to zero where `values` has none of it.
pub fn count_variants<V>(gauges: &Gauges<1>, label: &'static str, values: impl Iterator<Item = V>)
where
    V: strum::IntoEnumIterator + Copy + Eq + std::hash::Hash + Into<&'static str>,
{
    let counts = itertools::Itertools::counts(values);
    for variant in V::iter() {
        let count = counts.get(&variant).copied().unwrap_or_default();
        gauges.get_or_create(&[(label, variant.into())]).set(count as i64);
    }
}
