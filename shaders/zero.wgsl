// Starts the f32 sums of tensors that have no gradient in the first micro-batch.

fn on_element(record: Record, i: u32, len: u32) {}

fn on_unit(job: Job, record: Record, unit: u32) {
    store_unit(WEIGHTS_AT, DTYPE_F32, weights_window(job), job.weights_at, unit, unit_len(job, unit));
}
