//! The bytes come from the lab's runtime, which has an encoder of its own.

use lab::model::for_seeds;
use lab::nri::{Sandbox, piece, request};

use super::*;

fn run_web() -> Vec<u8> {
    let sandbox = Sandbox {
        id: "first".into(),
        pod: lab::builtin::pod("shop/web", &["10.0.0.2"])
            .label("io.kubernetes.pod.name", "web")
            .label("a", "b"),
        namespace_file: "/run/netns/web".into(),
    };
    request(3, "StateChange", &sandbox.event(1))
}

fn calls(
    reads: impl IntoIterator<Item = impl AsRef<[u8]>>,
) -> Result<Vec<Option<Call>>, Malformed> {
    let (mut decoder, mut calls) = (Decoder::default(), Vec::new());
    for bytes in reads {
        decoder.received.extend(bytes.as_ref());
        while let Some(frame) = decoder.next()? {
            calls.push(Call::decode(&frame.body).ok());
        }
    }
    Ok(calls)
}

#[test]
fn a_sandbox_has_the_labels_of_its_pod() {
    let Ok([Some(Call::Run(sandbox))]) = <[_; 1]>::try_from(calls([piece(&run_web())]).unwrap())
    else {
        panic!("it is not one call to run a sandbox");
    };
    assert_eq!(
        sandbox.labels.unwrap().iter().map(AsRef::as_ref).collect::<Vec<_>>(),
        [&("a".into(), "b".into())]
    );
    assert_eq!(sandbox.key.to_string(), "shop/web");
    assert_eq!(sandbox.addresses[0].to_string(), "10.0.0.2");
}

#[test]
fn calls_are_the_same_however_they_are_cut() {
    let stream = [run_web(), request(5, "Configure", &[]), run_web()].concat();
    let whole = calls([piece(&stream)]).unwrap();
    assert_eq!(whole.iter().flatten().count(), 3);
    for_seeds(200, |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let bytes: Vec<u8> = stream.chunks(rng.usize(1..80)).flat_map(piece).collect();
        assert_eq!(calls(bytes.chunks(rng.usize(1..80))).unwrap(), whole);
    });
}

#[test]
fn no_mutation_panics_and_a_huge_frame_is_refused_before_it_is_read() {
    let outcomes = std::cell::RefCell::new(std::collections::BTreeSet::new());
    for_seeds(20_000, |seed| {
        let (mut rng, mut bytes) = (fastrand::Rng::with_seed(seed), piece(&run_web()));
        for _ in 0..rng.u8(1..4) {
            let at = rng.usize(..bytes.len());
            bytes[at] = rng.u8(..);
        }
        outcomes
            .borrow_mut()
            .insert(calls([bytes]).ok().map(|calls| calls.first().map(Option::is_some)));
    });
    assert_eq!(outcomes.borrow().len(), 4, "refused, incomplete, undecodable and decoded");
    assert_eq!(calls([[0, 0, 0, 1, 1, 0, 0, 0]]), Err(Malformed::Length(1 << 24)));
}
