//! Parses any bytes as a recording, as `fusestep replay` does.
#![no_main]

mod budget;
#[allow(dead_code, reason = "only the command reads every field")]
#[path = "../../src/bin/fusestep/recording.rs"]
mod recording;

fn parse(file: &[u8]) {
    budget::within_budget(file.len(), || {
        let Ok(recording) = recording::Recording::parse(file) else { return };
        for tensor in &recording.tensors {
            assert_eq!(tensor.gradient(recording.steps).len(), tensor.start.len());
        }
        let _ = recording.config.footprint(&recording.params);
    });
}

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    parse(file);
    budget::with_header_length(file).inspect(|file| parse(file));
});
