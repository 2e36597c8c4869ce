use std::sync::Mutex;

/// Below this many elements, waking a thread costs more than it saves.
const ELEMENTS_PER_THREAD: usize = 48 * 1024;

/// Runs `work` on every task, which together cover `elements`.
///
/// Each thread has a contiguous share, the same at every step, so its data stays in its own
/// caches; one that finishes helps the others from their far ends. The calling thread has a share
/// too, so a short job does not wait for the pool to wake.
pub(super) fn for_each<T: Send>(tasks: impl Iterator<Item = T>, elements: usize, work: impl Fn(T) + Sync) {
    let wanted = elements / ELEMENTS_PER_THREAD;
    if wanted < 2 {
        return tasks.for_each(work);
    }
    let mut tasks: Vec<_> = tasks.collect();
    let threads = wanted.min(rayon::current_num_threads());
    let shares = (1..=threads)
        .rev()
        .map(|left| Mutex::new(tasks.split_off(tasks.len() - tasks.len() / left).into_iter()));
    let shares: Vec<_> = shares.collect();
    let drain = |own: usize| {
        let share =
            |offset: usize| shares[(own + offset) % threads].lock().expect("taking a task does not panic");
        std::iter::from_fn(|| share(0).next()).for_each(&work);
        (1..threads).for_each(|offset| std::iter::from_fn(|| share(offset).next_back()).for_each(&work));
    };
    rayon::in_place_scope(|scope| {
        (1..threads).for_each(|own| scope.spawn(move |_| drain(own)));
        drain(0);
    });
}
