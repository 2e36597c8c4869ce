/// Defines the blocking forms of async methods. A browser cannot block, so it has none.
macro_rules! blocking {
    ($(fn $name:ident = $async:ident $(<$generic:ident: $bound:path>)? (&self; $($arg:ident: $type:ty),*) -> $out:ty;)+) => {$(
        #[doc = concat!("Blocking form of [`", stringify!($async), "`](Self::", stringify!($async), ").")]
        #[cfg(not(target_family = "wasm"))]
        pub fn $name $(<$generic: $bound>)? (&self, $($arg: $type),*) -> $crate::Result<$out> {
            pollster::block_on(self.$async($($arg),*))
        }
    )+};
    ($(fn $name:ident = $async:ident (&mut self; $($arg:ident: $type:ty),*) -> $out:ty;)+) => {$(
        #[doc = concat!("Blocking form of [`", stringify!($async), "`](Self::", stringify!($async), ").")]
        #[cfg(not(target_family = "wasm"))]
        pub fn $name(&mut self, $($arg: $type),*) -> $crate::Result<$out> {
            pollster::block_on(self.$async($($arg),*))
        }
    )+};
    ($(fn $name:ident = $async:ident ($($arg:ident: $type:ty),*) -> $out:ty;)+) => {$(
        #[doc = concat!("Blocking form of [`", stringify!($async), "`](Self::", stringify!($async), ").")]
        #[cfg(not(target_family = "wasm"))]
        pub fn $name($($arg: $type),*) -> $crate::Result<$out> {
            pollster::block_on(Self::$async($($arg),*))
        }
    )+};
}
