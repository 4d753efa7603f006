//! Cached answers, and when each is due to be read again. Time is an argument.

use std::time::Duration;

use moka::policy::EvictionPolicy;
use tokio::time::Instant;

use super::Lane;
use crate::lookup::{Answer, Query, Settings};

pub struct Cache {
    entries: moka::sync::Cache<Query, Entry>,
    refresh_after: Duration,
    retry_not_found_after: Duration,
    /// By `Lane`.
    lifetimes: [Duration; 2],
}

#[derive(Clone)]
struct Entry {
    answer: Answer,
    due: Instant,
    dropped: Instant,
}

impl Cache {
    pub fn new(settings: &Settings) -> Self {
        let lifetimes =
            [settings.cache_time, settings.waiting_cache_time.unwrap_or(settings.cache_time)];
        // The library's own expiry only frees the memory.
        let entries = moka::sync::Cache::builder()
            .max_capacity(settings.cache_size)
            .eviction_policy(EvictionPolicy::lru())
            .time_to_live(lifetimes[0].max(lifetimes[1]));
        Self {
            entries: entries.build(),
            refresh_after: settings.refresh_after,
            retry_not_found_after: settings.retry_not_found_after,
            lifetimes,
        }
    }

    /// The answer, and whether to read the key now.
    pub fn get(&self, query: &Query, now: Instant) -> (Option<Answer>, bool) {
        self.entry(query, now).map_or((None, true), |entry| (Some(entry.answer), entry.due <= now))
    }

    /// `Unknown` is a read that failed.
    pub fn record(&self, query: &Query, answer: Answer, lane: Lane, now: Instant) {
        let (refresh, dropped) = (now + self.refresh_after, now + self.lifetimes[lane as usize]);
        let found_before =
            self.entry(query, now).filter(|old| matches!(old.answer, Answer::Found(_)));
        let entry = match (answer, found_before) {
            // That is no write, or a deleted pod that is still asked for would stay forever.
            (Answer::NotFound | Answer::Unknown, Some(old)) => Entry { due: refresh, ..old },
            (answer @ Answer::NotFound, None) => {
                Entry { answer, due: now + self.retry_not_found_after, dropped }
            }
            (answer, _) => Entry { answer, due: refresh, dropped },
        };
        self.entries.insert(query.clone(), entry);
    }

    fn entry(&self, query: &Query, now: Instant) -> Option<Entry> {
        self.entries.get(query).filter(|entry| now < entry.dropped)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lookup::{Identity, Kind};
    use crate::model::Key;

    fn found() -> Answer {
        Answer::Found(Identity::new(Kind::Pod, &Key::new("shop", "web")).into())
    }

    /// Records each answer at its minute. Gives the answer then, and the minutes at which it is due
    /// and dropped.
    fn after(lane: Lane, reads: &[(u32, Answer)]) -> (Answer, u32, u32) {
        let cache = Cache::new(&Settings {
            waiting_cache_time: Some(Duration::from_mins(30)),
            ..Settings::default()
        });
        let (query, start) = (Query::Pod(Key::new("shop", "web")), Instant::now());
        let at = |minute| start + Duration::from_mins(1) * minute;
        assert_eq!(cache.get(&query, start), (None, true));
        for (minute, answer) in reads {
            cache.record(&query, answer.clone(), lane, at(*minute));
        }
        let last = reads[reads.len() - 1].0;
        let first_minute = |test: fn((Option<Answer>, bool)) -> bool| {
            (last..).find(|&minute| test(cache.get(&query, at(minute)))).unwrap()
        };
        (
            cache.get(&query, at(last)).0.unwrap(),
            first_minute(|(_, is_due)| is_due),
            first_minute(|(answer, _)| answer.is_none()),
        )
    }

    #[test]
    fn an_answer_is_served_refreshed_and_dropped_after_its_last_write() {
        assert_eq!(after(Lane::Background, &[(0, found())]), (found(), 3, 21));
        assert_eq!(after(Lane::Background, &[(0, found()), (10, found())]), (found(), 13, 31));
        assert_eq!(after(Lane::Waiting, &[(0, found())]), (found(), 3, 30));
    }

    #[test]
    fn nothing_found_is_retried_sooner_than_a_failure() {
        assert_eq!(after(Lane::Background, &[(0, Answer::NotFound)]), (Answer::NotFound, 1, 21));
        assert_eq!(after(Lane::Background, &[(0, Answer::Unknown)]), (Answer::Unknown, 3, 21));
        assert_eq!(
            after(Lane::Background, &[(0, Answer::NotFound), (1, Answer::Unknown)]).0,
            Answer::Unknown
        );
    }

    #[test]
    fn a_refresh_that_finds_nothing_or_fails_keeps_the_data_until_it_is_dropped() {
        for result in [Answer::NotFound, Answer::Unknown] {
            assert_eq!(
                after(Lane::Background, &[(0, found()), (5, result.clone())]),
                (found(), 8, 21)
            );
            assert_eq!(after(Lane::Background, &[(0, found()), (21, result.clone())]).0, result);
        }
    }

    #[test]
    fn the_cache_keeps_to_its_size() {
        let cache = Cache::new(&Settings { cache_size: 10, ..Settings::default() });
        let query = |number: u32| Query::Address(std::net::Ipv4Addr::from(number).into());
        (0..1000).for_each(|number| {
            cache.record(&query(number), found(), Lane::Background, Instant::now())
        });
        cache.entries.run_pending_tasks();
        assert_eq!(
            (cache.entries.entry_count(), cache.get(&query(999), Instant::now()).0),
            (10, Some(found()))
        );
    }
}
