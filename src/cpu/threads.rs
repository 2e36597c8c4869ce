use std::sync::Mutex;

/// Below this many elements, waking a thread costs more than it saves.
const ELEMENTS_PER_THREAD: usize = 48 * 1024;

/// Runs `work` on every task, which together cover `elements`.
///
/// The calling thread takes tasks too, so a short job does not wait for the pool to wake.
pub(super) fn for_each<T: Send>(
    tasks: impl Iterator<Item = T> + Send,
    elements: usize,
    work: impl Fn(T) + Sync,
) {
    let wanted = elements / ELEMENTS_PER_THREAD;
    if wanted < 2 {
        return tasks.for_each(work);
    }
    let tasks = Mutex::new(tasks);
    let next = || tasks.lock().expect("taking a task does not panic").next();
    let drain = || std::iter::from_fn(next).for_each(&work);
    rayon::in_place_scope(|scope| {
        for _ in 1..wanted.min(rayon::current_num_threads()) {
            scope.spawn(|_| drain());
        }
        drain();
    });
}
