//! Runs a test's ranks by starting this same test again under `mpirun`.

use std::env;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use fusestep_mpi::Job;
use tempfile::TempDir;

pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

const SCENE: &str = "FUSESTEP_TEST_SCENE";
const FOLDER: &str = "FUSESTEP_TEST_FOLDER";
const FINISHED: &str = "the ranks have finished";
const TIMEOUT_SECONDS: &str = "120";

/// Shared memory and loopback only. Containers often forbid the single-copy mechanism.
const ON_THIS_MACHINE: &str = "--oversubscribe --bind-to none --mca plm isolated --mca pml ob1 \
    --mca btl self,vader --mca btl_vader_single_copy_mechanism none --mca oob_tcp_if_include lo \
    --mca mpi_yield_when_idle 1";

pub struct Jobs {
    test: &'static str,
    folder: TempDir,
}

impl Jobs {
    /// Must come first in a test. In a rank it runs `body`, a closure written in that test, with
    /// the job's scene and a checkpoint's path, and never returns.
    pub fn new<F: FnOnce(&Job, &str, &Path) -> Outcome>(body: F) -> Self {
        if let (Ok(scene), Some(folder)) = (env::var(SCENE), env::var_os(FOLDER)) {
            fusestep_mpi::run(|job| body(job, &scene, &checkpoint_in(folder.as_ref())));
            println!("{FINISHED}");
            std::process::exit(0);
        }
        let (_crate, closure) = std::any::type_name::<F>().split_once("::").unwrap();
        Self { test: closure.trim_end_matches("::{{closure}}"), folder: TempDir::new().unwrap() }
    }

    pub fn checkpoint(&self) -> PathBuf {
        checkpoint_in(self.folder.path())
    }

    /// The names of the files in the checkpoint's folder.
    pub fn files(&self) -> Vec<String> {
        let entries = self.folder.path().read_dir().unwrap();
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
    }

    #[track_caller]
    pub fn succeed(&self, ranks: usize, scene: &str) {
        let (status, output) = self.launch(ranks, scene);
        assert!(status == 0 && output.contains(FINISHED), "{ranks} ranks, {scene}: {status}\n{output}");
    }

    #[track_caller]
    pub fn fail(&self, ranks: usize, scene: &str, cause: &str) {
        let (status, output) = self.launch(ranks, scene);
        let failed = status != 0 && !output.contains(FINISHED);
        assert!(failed && output.contains(cause), "{ranks} ranks, {scene}: {status}\n{output}");
    }

    fn launch(&self, ranks: usize, scene: &str) -> (i32, String) {
        // Jobs that start together would race to make Open MPI's default folder.
        let scratch = TempDir::new().unwrap();
        let as_root = scratch.path().metadata().unwrap().uid() == 0;
        let output = Command::new("timeout")
            .args(["--verbose", "--kill-after=10", TIMEOUT_SECONDS, "mpirun", "-n", &ranks.to_string()])
            .args(ON_THIS_MACHINE.split_whitespace())
            .args(as_root.then_some("--allow-run-as-root"))
            .arg(env::current_exe().unwrap())
            .args(["--exact", self.test, "--include-ignored", "--nocapture", "--test-threads=1"])
            .envs([(SCENE, scene), ("LC_ALL", "C"), ("RUST_BACKTRACE", "0")])
            .envs([(FOLDER, self.folder.path()), ("TMPDIR", scratch.path())])
            .output()
            .expect("`timeout` starts");
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(!text.contains("timeout: sending signal"), "{ranks} ranks, {scene}: the job hung\n{text}");
        (output.status.code().unwrap_or(-1), text)
    }
}

fn checkpoint_in(folder: &Path) -> PathBuf {
    folder.join("run.safetensors")
}
