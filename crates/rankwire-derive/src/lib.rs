//! The derive macro that rankwire re-exports (internal). The code that it writes has no `unsafe`.

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Data, DataEnum, DeriveInput, Error, Fields, Type, parse_macro_input, parse_quote};

/// Implements `Datatype` for a struct whose fields have it, or for an enum without fields.
#[proc_macro_derive(Datatype)]
pub fn derive_datatype(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    expand(parse_macro_input!(input)).unwrap_or_else(Error::into_compile_error).into()
}

fn expand(mut input: DeriveInput) -> syn::Result<TokenStream> {
    let [write, read] = match &input.data {
        Data::Struct(data) => of_struct(&data.fields, &input),
        Data::Enum(data) => of_enum(data)?,
        Data::Union(_) => {
            return Err(Error::new(input.ident.span(), "a union cannot be a `Datatype`"));
        }
    };
    for parameter in input.generics.type_params_mut() {
        parameter.bounds.push(parse_quote!(::rankwire::Datatype));
    }
    let (name, (parameters, arguments, bounds)) = (&input.ident, input.generics.split_for_impl());
    Ok(quote! {
        #[automatically_derived]
        impl #parameters ::rankwire::Datatype for #name #arguments #bounds {
            type Bits = ::core::primitive::u8;

            #[inline]
            fn write_bytes(&self, __bytes: &mut [::core::primitive::u8]) {
                #write
            }

            #[inline]
            fn read_bytes(__bytes: &[::core::primitive::u8]) -> ::core::option::Option<Self> {
                #read
            }
        }
    })
}

fn has_repr(input: &DeriveInput, word: &str) -> bool {
    let reprs = input.attrs.iter().filter(|attribute| attribute.path().is_ident("repr"));
    let lists = reprs.filter_map(|attribute| attribute.meta.require_list().ok());
    lists.flat_map(|list| list.tokens.clone()).any(|token| token.to_string() == word)
}

/// The fields of a `repr(C)` struct keep their offsets, so that C can read the message. Those of
/// any other follow each other as declared, since two builds may order them differently in memory.
fn of_struct(fields: &Fields, input: &DeriveInput) -> [TokenStream; 2] {
    let (is_c, is_packed) = (has_repr(input, "C"), has_repr(input, "packed"));
    let (mut writes, mut reads, mut sizes) = (Vec::new(), Vec::new(), Vec::new());
    for (field, member) in fields.iter().zip(fields.members()) {
        let kind = &field.ty;
        let offset = match is_c {
            true => quote!(::core::mem::offset_of!(Self, #member)),
            false => quote!((0 #(+ #sizes)*)),
        };
        // A packed field cannot be borrowed, so the braces copy it.
        let value = if is_packed { quote!(&{ self.#member }) } else { quote!(&self.#member) };
        let (write, read) = (write(kind), read(kind));
        writes.push(quote!({ let (__value, __bytes) = (#value, &mut __bytes[#offset..]); #write }));
        reads.push(quote!(#member: { let __bytes = &__bytes[#offset..]; #read }?));
        sizes.push(quote!(::core::mem::size_of::<#kind>()));
    }
    [quote!(#(#writes)*), quote!(::core::option::Option::Some(Self { #(#reads),* }))]
}

/// Code that writes `__value` to the start of `__bytes`. An array of `bool` or of a derived type
/// cannot implement the trait beside the arrays of plain data, so arrays are taken apart here.
fn write(kind: &Type) -> TokenStream {
    match kind {
        Type::Group(group) => write(&group.elem),
        Type::Array(array) => {
            let (element, write) = (&array.elem, write(&array.elem));
            quote!(for (__index, __value) in __value.iter().enumerate() {
                let __bytes = &mut __bytes[__index * ::core::mem::size_of::<#element>()..];
                #write
            })
        }
        _ => {
            let call = quote_spanned!(kind.span()=> <#kind as ::rankwire::Datatype>::write_bytes);
            quote!(#call(__value, __bytes);)
        }
    }
}

/// Code that reads an `Option` of the type from the start of `__bytes`.
fn read(kind: &Type) -> TokenStream {
    match kind {
        Type::Group(group) => read(&group.elem),
        Type::Array(array) => {
            let read = read(&array.elem);
            quote!(::rankwire::__read_array(__bytes, |__bytes| #read))
        }
        _ => {
            let call = quote_spanned!(kind.span()=> <#kind as ::rankwire::Datatype>::read_bytes);
            quote!(#call(__bytes))
        }
    }
}

/// A variant travels as its discriminant, in as many bytes as the enum has.
fn of_enum(data: &DataEnum) -> syn::Result<[TokenStream; 2]> {
    if let Some(variant) = data.variants.iter().find(|it| !matches!(it.fields, Fields::Unit)) {
        let text = "an enum with fields has no fixed form; derive serde's traits, and use the \
                    calls that end in `_value`";
        return Err(Error::new(variant.span(), text));
    }
    let names: Vec<_> = data.variants.iter().map(|variant| &variant.ident).collect();
    let size = quote!(::core::mem::size_of::<Self>().min(16));
    let number = |name| quote!((Self::#name as ::core::primitive::i128).to_le_bytes());
    let numbers: Vec<_> = names.iter().map(number).collect();
    let write = quote! {
        let __number = match *self { #(Self::#names => #numbers),* };
        __bytes[..#size].copy_from_slice(&__number[..#size]);
    };
    let read = quote! {
        #(if __bytes[..#size] == #numbers[..#size] {
            return ::core::option::Option::Some(Self::#names);
        })*
        ::core::option::Option::None
    };
    Ok([write, read])
}
