//! Joins the files in `shaders/` into kernels, and generates the few declarations that vary.

use std::fmt::Write;

use super::arena::{Row, Tiling};
use super::names;
use crate::formats::{Layout, Plane};
use crate::plan::{Class, Plan};
use crate::rules::{Field, MAX_STATE, Structure};
use crate::{Config, Dtype, Launch, Params, Result, Rule};

macro_rules! files {
    ($($name:literal),+) => { concat!($(include_str!(concat!("../../shaders/", $name, ".wgsl")), "\n"),+) };
}

/// Appends a line of WGSL.
macro_rules! emit {
    ($text:expr, $($format:tt)+) => { writeln!($text, $($format)+).expect("writing to a string") };
}

/// Binding numbers; 0 is that of the jobs.
pub(super) const LEDGER_BINDING: u32 = 1;
pub(super) const RECORDS_BINDING: u32 = 2;
pub(super) const STATE_BINDING: u32 = 3;
pub(super) const AVERAGE_BINDING: u32 = 4;
pub(super) const FIRST_WINDOW: u32 = 5;

/// The most windows in a dispatch.
pub(super) const MAX_WINDOWS: u32 = 64;

/// The first of a unit's words after its weights and gradients.
const STATE_WORD: usize = 16;

/// What a kernel does with the elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Pass {
    /// Clipping by value costs two instructions an element, and so has kernels of its own.
    Step {
        clamps: bool,
    },
    Norm,
    Follow,
    Swap,
    /// Unless it `adds`, it overwrites the sums.
    Accumulate {
        adds: bool,
    },
    Zero,
}

impl Pass {
    pub fn has_weights(self) -> bool {
        self != Self::Norm
    }

    pub fn has_gradient(self) -> bool {
        !matches!(self, Self::Follow | Self::Swap | Self::Zero)
    }
}

/// How a kernel reaches the caller's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Windows {
    /// Weights in the first window and gradients in the second, with no choice at run time.
    Apart,
    /// Each job names its own among this many.
    Any(u32),
}

impl Windows {
    pub fn count(self) -> u32 {
        match self {
            Self::Apart => 2,
            Self::Any(count) => count,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Variant {
    pub pass: Pass,
    pub wide: bool,
    pub windows: Windows,
}

/// What all variants of one class's kernels work on.
pub(super) struct Subject {
    pub class: Class,
    pub tiling: Tiling,
    pub averaged: bool,
}

/// The launch shapes for a hardware GPU. An invocation with one unit already has 32 bytes or more
/// in flight, several times what it takes to fill the memory bus at full occupancy. The norm takes
/// more, to spread the cost of its reduction.
pub(super) const HARDWARE_STEP: Launch = Launch { workgroup_size: 256, units: 1 };
pub(super) const HARDWARE_NORM: Launch = Launch { workgroup_size: 256, units: 16 };

/// A complete WGSL module, as the library compiles it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Shader {
    /// `guard`, `tensor-norms`, or the rule, the formats and the kernel, such as `AdamW/f32/f32/step/wide/2`.
    /// The last part is the number of bindings for the caller's buffers.
    pub name: String,
    /// The WGSL.
    pub source: String,
}

/// Every kind of kernel that `config` can use for `params`, to read or to give to other tools.
pub fn shaders<R: Rule>(config: &Config<R>, params: &Params) -> Result<Vec<Shader>> {
    let plan = Plan::new(config, params)?;
    let mut all = vec![
        Shader { name: "guard".into(), source: guard(HARDWARE_NORM.workgroup_size) },
        Shader { name: "tensor-norms".into(), source: tensor_norms(HARDWARE_NORM.workgroup_size) },
    ];
    for (index, class) in plan.classes.iter().enumerate() {
        let subject = Subject {
            class: class.clone(),
            tiling: Tiling::new(&plan, index, 1 << 30),
            averaged: plan.averaged,
        };
        let prefix = format!("{}/{}/{}", class.structure.name, class.layout.weights, class.layout.gradient);
        all.push(Shader { name: format!("{prefix}/prepare"), source: prepare(&subject) });
        let step = Pass::Step { clamps: false };
        let mut kinds = vec![
            ("step", step, Windows::Apart),
            ("step", step, Windows::Any(1)),
            ("step", step, Windows::Any(8)),
            ("step", step, Windows::Any(MAX_WINDOWS)),
            ("clamping", Pass::Step { clamps: true }, Windows::Apart),
            ("norm", Pass::Norm, Windows::Any(1)),
            ("norm", Pass::Norm, Windows::Any(MAX_WINDOWS)),
        ];
        if plan.averaged {
            kinds.extend([("follow", Pass::Follow, Windows::Any(1)), ("swap", Pass::Swap, Windows::Any(1))]);
        }
        if class.layout.weights == Dtype::F32 && class.layout.planes.is_empty() {
            kinds.extend([
                ("accumulate", Pass::Accumulate { adds: true }, Windows::Apart),
                ("zero", Pass::Zero, Windows::Any(1)),
            ]);
        }
        for (kind, pass, windows) in kinds {
            let launch =
                if pass == Pass::Norm { HARDWARE_NORM } else { config.launch.unwrap_or(HARDWARE_STEP) };
            for (wide, width) in [(true, "wide"), (false, "narrow")] {
                let source = kernel(&subject, Variant { pass, wide, windows }, launch, true);
                all.push(Shader { name: format!("{prefix}/{kind}/{width}/{}", windows.count()), source });
            }
        }
    }
    Ok(all)
}

pub(super) fn guard(workgroup_size: u32) -> String {
    format!("const WORKGROUP = {workgroup_size}u;\n{}", files!("ledger", "reduce", "guard"))
}

pub(super) fn tensor_norms(workgroup_size: u32) -> String {
    format!("const WORKGROUP = {workgroup_size}u;\n{}", files!("ledger", "reduce", "tensor_norms"))
}

pub(super) fn prepare(Subject { class: Class { structure, layout }, averaged, .. }: &Subject) -> String {
    let mut text = files!("prepare").to_owned();
    emit!(text, "const AVERAGED = {averaged};");
    emit!(text, "const SQUARES_GRADIENT = {};", structure.squares_gradient());
    emit!(text, "const F16_GRADIENT = {};", layout.gradient == Dtype::F16);
    with_rule(structure, &text)
}

/// Without `written_out`, every unit takes the careful loop over its elements.
pub(super) fn kernel(subject: &Subject, variant: Variant, launch: Launch, written_out: bool) -> String {
    let Subject { class, tiling, averaged } = subject;
    let over_units = |own: &str| files!("units").to_owned() + own;
    let mut text = match variant.pass {
        Pass::Norm => files!("ledger", "formats/weights", "reduce", "norm").to_owned(),
        Pass::Step { clamps } => {
            over_units(files!("formats/moments", "formats/codec", "average", "element", "step"))
                + &format!("const CLAMPS = {clamps};\nconst WRITTEN_OUT = {written_out};\n")
        }
        Pass::Follow => over_units(files!("average", "follow")),
        Pass::Zero => over_units(files!("zero")),
        Pass::Swap => over_units(files!("swap")),
        Pass::Accumulate { adds } => over_units(files!("accumulate")) + &format!("const ADDS = {adds};\n"),
    };
    text += files!("formats/words", "jobs");
    text += if variant.wide { files!("wide") } else { files!("narrow") };
    emit!(text, "const WORKGROUP = {}u;\nconst UNITS = {}u;", launch.workgroup_size, launch.units);
    // The moving average has up to 8 words, and `rotate` names the word after a plane.
    let words = STATE_WORD + tiling.words() + 9;
    emit!(text, "const UNIT = {}u;\nconst WORDS = {}u;", tiling.unit, words);
    emit!(text, "const GRADIENT_DTYPE = DTYPE_{};", class.layout.gradient.to_string().to_uppercase());
    windows(&mut text, variant);
    if variant.pass == Pass::Norm {
        return text;
    }
    formats(&mut text, class, tiling);
    state(&mut text, tiling, matches!(variant.pass, Pass::Step { .. }), *averaged);
    with_rule(&class.structure, &text)
}

/// The rule's own WGSL comes first, so that the compiler's line numbers are those of its file.
fn with_rule(structure: &Structure, kernel: &str) -> String {
    let mut text = format!("{}\n", structure.wgsl);
    if !names::declared(structure.wgsl).contains(&"prepare") {
        text += files!("rules/default_prepare");
    }
    text += files!("rules/prelude");
    for (name, on) in &structure.flags {
        emit!(text, "const {name} = {on};");
    }
    // WGSL has no empty structs, so both of these end in padding.
    let fields = structure
        .fields
        .iter()
        .map(|(name, field)| format!("{name}: {}, ", if *field == Field::Decay { "Decay" } else { "f32" }));
    emit!(text, "struct Hyper {{ {}padding: f32 }}", fields.collect::<String>());
    let slots: Vec<_> = (0..MAX_STATE)
        .map(|slot| {
            structure.slots.get(slot).map_or(format!("padding{slot}"), |(name, _)| (*name).to_owned())
        })
        .collect();
    emit!(text, "struct State {{ {}: f32 }}", slots.join(": f32, "));
    emit!(text, "fn fusestep_state(v: vec4f) -> State {{ return State(v.x, v.y, v.z, v.w); }}");
    emit!(text, "fn fusestep_slots(s: State) -> vec4f {{ return vec4f(s.{}); }}", slots.join(", s."));
    let internal =
        files!("scramble", "formats/noise", "formats/weights", "ledger", "record").to_owned() + kernel;
    let internal = names::apart_from(&text, &internal);
    text + &internal
}

/// All windows are writable: wgpu refuses one buffer as both read-only and writable in a dispatch.
fn windows(text: &mut String, Variant { windows, wide, .. }: Variant) {
    for index in 0..windows.count() {
        emit!(
            text,
            "@group(0) @binding({}) var<storage, read_write> window{index}: array<{}>;",
            FIRST_WINDOW + index,
            if wide { "vec4u" } else { "u32" }
        );
    }
    let (weights, gradient) =
        if windows == Windows::Apart { ("0u", "1u") } else { ("job.weights_window", "job.gradient_window") };
    emit!(text, "fn weights_window(job: Job) -> u32 {{ return {weights}; }}");
    emit!(text, "fn gradient_window(job: Job) -> u32 {{ return {gradient}; }}");
    let (address, load, store) = match wide {
        true => ("u32", "value = @[at];", "@[at] = value;"),
        // Where words share an address, the first is the real one, so it is stored last.
        false => (
            "vec4u",
            "value = vec4u(@[at.x], @[at.y], @[at.z], @[at.w]);",
            "@[at.w] = value.w; @[at.z] = value.z; @[at.y] = value.y; @[at.x] = value.x;",
        ),
    };
    let [load, store] = [load, store].map(|statement| choose(0..windows.count(), statement));
    emit!(
        text,
        "fn load_quad(window: u32, at: {address}) -> vec4u {{ var value: vec4u; {load} return value; }}"
    );
    emit!(text, "fn store_quad(window: u32, at: {address}, value: vec4u) {{ {store} }}");
}

/// A tree of branches that runs `statement` with `@` as the window whose number is `window`.
fn choose(among: std::ops::Range<u32>, statement: &str) -> String {
    if among.len() == 1 {
        return statement.replace('@', &format!("window{}", among.start));
    }
    let middle = among.start.midpoint(among.end);
    format!(
        "if window < {middle}u {{ {} }} else {{ {} }}",
        choose(among.start..middle, statement),
        choose(middle..among.end, statement)
    )
}

fn formats(text: &mut String, class: &Class, tiling: &Tiling) {
    let Layout { weights, remainder, planes, .. } = &class.layout;
    let (mut slot_bits, mut slots_at) = ([0; MAX_STATE], [0; MAX_STATE]);
    let (mut moments_at, mut ratio_at, mut remainder_at) = (0, 0, 0);
    let mut word = STATE_WORD;
    for plane in planes {
        match *plane {
            Plane::F32(slot) | Plane::Bf16(slot) => {
                (slot_bits[slot], slots_at[slot]) = (plane.size() * 8, word)
            }
            Plane::Moments(_) => (moments_at, ratio_at) = (word, word),
            Plane::Ratio => ratio_at = word,
            Plane::Remainder => remainder_at = word,
        }
        word += plane.size() * tiling.unit / 4;
    }
    let vector = |[x, y, z, w]: [usize; MAX_STATE]| format!("vec4u({x}u, {y}u, {z}u, {w}u)");
    let [a, b, c, d] = class.structure.stored_slots();
    let constants = [
        ("WEIGHT_DTYPE", format!("DTYPE_{weights}").to_uppercase()),
        ("WEIGHT_LIMIT", format!("{:#x}u", class.layout.weight_limit().to_bits())),
        ("STATE_LIMIT", format!("{:#x}u", class.layout.state_limit().to_bits())),
        ("STORED", format!("vec4({a}, {b}, {c}, {d})")),
        ("REMAINDER", format!("REMAINDER_{remainder:?}").to_uppercase()),
        ("REMAINDER_AT", format!("{remainder_at}u")),
        ("SLOT_BITS", vector(slot_bits)),
        ("SLOTS_AT", vector(slots_at)),
        ("PACKED_MOMENTS", class.layout.moments().is_some().to_string()),
        ("MEAN_SLOT", format!("{}u", class.layout.moments().unwrap_or(0))),
        ("MOMENTS_AT", format!("{moments_at}u")),
        ("RATIO_AT", format!("{ratio_at}u")),
        ("AVERAGE_AT", format!("{word}u")),
        ("DECOUPLED", class.structure.decoupled.to_string()),
    ];
    for (name, value) in constants {
        emit!(text, "const {name} = {value};");
    }
}

/// Declares the tiles, if they are `wanted`, and the moving average, and moves a unit of them.
fn state(text: &mut String, tiling: &Tiling, wanted: bool, averaged: bool) {
    let (mut members, mut places, units) = (String::new(), Vec::new(), tiling.units);
    for (index, Row { bytes, .. }) in tiling.rows.iter().enumerate().filter(|_| wanted) {
        emit!(members, "    row{index}: array<vec{}u, {units}>,", bytes / 4);
        places.push((format!("tiles[unit / {units}u].row{index}[unit % {units}u]"), bytes / 4));
    }
    if !places.is_empty() {
        emit!(
            text,
            "struct Tile {{\n{members}}}\n@group(0) @binding({STATE_BINDING}) var<storage, read_write> tiles: array<Tile>;"
        );
    }
    emit!(text, "const AVERAGED = {averaged};");
    if averaged {
        emit!(text, "@group(0) @binding({AVERAGE_BINDING}) var<storage, read_write> averages: array<vec4u>;");
        let quads = tiling.unit / 4;
        places.extend((0..quads).map(|quad| (format!("averages[unit * {quads}u + {quad}u]"), 4)));
    }
    let (mut loads, mut stores) = (String::new(), String::new());
    let mut word = STATE_WORD + if wanted { 0 } else { tiling.words() };
    for (place, words) in places {
        let accessor = if words == 4 { "quad" } else { "pair" };
        emit!(loads, "    set_{accessor}({word}u, {place});");
        emit!(stores, "    {place} = {accessor}({word}u);");
        word += words;
    }
    emit!(text, "fn load_state(unit: u32) {{\n{loads}}}\nfn store_state(unit: u32) {{\n{stores}}}");
}
