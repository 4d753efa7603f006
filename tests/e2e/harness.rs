//! Runs the scenarios, and reports those that this machine cannot run as ignored, with the reason.

use std::cell::RefCell;
use std::process::{Command, ExitCode};
use std::sync::{PoisonError, RwLock};
use std::{env, panic, thread};

use lab::{Lab, assets};
use libtest_mimic::{Arguments, Completion, Trial};

pub const BINARY: &str = env!("CARGO_BIN_EXE_serviceroute");

/// Lists the scenarios of a file, after what they need. One that is left out is dead code, which
/// the compiler reports.
macro_rules! scenarios {
    ($([$($need:expr),*] => $($name:ident),+;)+) => {
        pub fn scenarios() -> Vec<libtest_mimic::Trial> {
            #[allow(unused_imports)]
            use $crate::harness::Need::*;
            let file = module_path!().split_once("::").unwrap().1;
            let mut trials = Vec::new();
            $(
                let needs = &[$($need),*];
                $(trials.push($crate::harness::trial(file, stringify!($name), needs, $name));)+
            )+
            trials
        }
    };
}
pub(crate) use scenarios;

#[derive(PartialEq)]
pub enum Need {
    Root,
    /// No other scenario runs meanwhile.
    WholeMachine,
    Docker,
    /// A program on `PATH`.
    Program(&'static str),
    /// A Kubernetes program that the envtest release lacks.
    Kubernetes(&'static str),
    /// These three are what `.ci/install` leaves in the cache.
    Tool(&'static str),
    Kernel(&'static str),
    Release,
}

impl Need {
    fn unmet(&self) -> Option<String> {
        let docker_answers =
            || Command::new("docker").arg("info").output().is_ok_and(|it| it.status.success());
        match *self {
            Self::Root if !lab::can_isolate() => Some("needs root".into()),
            Self::Root => Self::Program("ip").unmet(),
            Self::Docker if !docker_answers() => Some("needs Docker".into()),
            Self::Program(name) if assets::installed(name).is_none() => {
                Some(format!("needs {name}"))
            }
            Self::Kubernetes(name) if !assets::program(name).exists() => {
                Some(format!("needs {name} beside kube-apiserver"))
            }
            Self::Tool(name) if !assets::tools().join(name).exists() => {
                Some(format!("needs {name} from .ci/install"))
            }
            Self::Kernel(series) if !assets::kernel(series).exists() => {
                Some(format!("needs Linux {series} from .ci/install"))
            }
            Self::Release if !assets::release().exists() => {
                Some("needs the last release's binary from .ci/install".into())
            }
            _ => None,
        }
    }
}

/// A scenario either borrows a lab that others have used, or takes nothing and starts its own.
pub trait Scenario<Signature>: Send + 'static {
    fn play(self);
}

impl<F: FnOnce(&Lab) + Send + 'static> Scenario<&'static Lab> for F {
    fn play(self) {
        thread_local!(static LAB: RefCell<Option<Lab>> = const { RefCell::new(None) });
        let lab = LAB.take().unwrap_or_else(|| Lab::start(BINARY));
        self(&lab);
        lab.reset();
        LAB.set(Some(lab));
    }
}

impl<F: FnOnce() + Send + 'static> Scenario<()> for F {
    /// A lab takes its thread into namespaces of its own, so it needs a thread of its own.
    fn play(self) {
        thread::spawn(self).join().unwrap_or_else(|failure| panic::resume_unwind(failure));
    }
}

pub fn trial<S>(
    file: &str,
    name: &str,
    needs: &'static [Need],
    scenario: impl Scenario<S>,
) -> Trial {
    static MACHINE: RwLock<()> = RwLock::new(());
    Trial::ignorable_test(format!("{file}::{name}"), || {
        let (_whole, _share);
        if needs.contains(&Need::WholeMachine) {
            _whole = MACHINE.write().unwrap_or_else(PoisonError::into_inner);
        } else {
            _share = MACHINE.read().unwrap_or_else(PoisonError::into_inner);
        }
        if let Some(reason) = needs.iter().find_map(Need::unmet) {
            return Ok(Completion::ignored_with(reason));
        }
        scenario.play();
        Ok(Completion::Completed)
    })
}

pub fn run(trials: impl IntoIterator<Item = Vec<Trial>>) -> ExitCode {
    let mut arguments = Arguments::from_args();
    // The scenarios mostly wait, so more of them than cores can run at once.
    arguments.test_threads.get_or_insert(5);
    // The command line takes only one filter.
    let named = env::var("LAB_SCENARIOS").ok();
    let is_named = |trial: &Trial| {
        named.as_ref().is_none_or(|names| names.split(',').any(|it| it == trial.name()))
    };
    let conclusion =
        libtest_mimic::run(&arguments, trials.into_iter().flatten().filter(is_named).collect());
    if conclusion.num_ignored > 0 && env::var_os("CI").is_some() {
        eprintln!("CI must run every test, and {} were ignored", conclusion.num_ignored);
        return ExitCode::FAILURE;
    }
    conclusion.exit_code()
}
