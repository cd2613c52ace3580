//! Entry points that return `-FI_ENOSYS`, by their number of arguments. libfabric's headers call through its
//! tables without looking, so none may be null.

macro_rules! unsupported {
    ($($name:ident($($argument:ident)*))*) => {$(
        pub unsafe extern "C" fn $name<R: From<i16>, $($argument),*>($(_: $argument),*) -> R {
            R::from(-libc::ENOSYS as i16)
        }
    )*};
}

unsupported! {
    no1(A)
    no2(A B)
    no3(A B C)
    no4(A B C D)
    no5(A B C D E)
    no6(A B C D E F)
    no9(A B C D E F G H I)
    no10(A B C D E F G H I J)
    no11(A B C D E F G H I J K)
    no12(A B C D E F G H I J K L)
}
