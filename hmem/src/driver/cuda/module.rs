//! Code for the GPU.

use std::ffi::CStr;
use std::ptr::null_mut;

use cudarc::driver::sys::CUjitInputType::CU_JIT_INPUT_PTX;

use super::call::cu;
use crate::error::{Result, log_failure};

/// Machine code for the current context's GPU. Compiling takes up to a tenth of a second, but
/// unlike loading it does not wait for running kernels.
pub struct Image(Vec<u8>);

impl Image {
    pub fn compile(ptx: &CStr) -> Result<Image> {
        let (mut linker, mut code, mut len) = (null_mut(), null_mut(), 0);
        let (text, size) = (ptx.as_ptr().cast_mut().cast(), ptx.count_bytes() + 1);
        let (name, no_names, no_values) = (c"weft".as_ptr(), null_mut(), null_mut());
        // SAFETY: the outputs are locals, the text is only read, and the linker owns the code
        // until it is destroyed.
        unsafe {
            cu!(cuLinkCreate_v2(0, no_names, no_values, &mut linker))?;
            let kind = CU_JIT_INPUT_PTX;
            let image =
                cu!(cuLinkAddData_v2(linker, kind, text, size, name, 0, no_names, no_values))
                    .and_then(|()| cu!(cuLinkComplete(linker, &mut code, &mut len)))
                    .map(|()| Image(std::slice::from_raw_parts(code.cast(), len).to_vec()));
            log_failure(cu!(cuLinkDestroy(linker)));
            image
        }
    }

    /// Loads the code into the current context, which owns it from then on. The call waits for
    /// all running kernels, and meanwhile holds up every other thread's CUDA calls.
    pub fn load(&self) -> Result<Module> {
        let mut module = null_mut();
        // SAFETY: the output is a local, and the bytes are the linker's.
        unsafe { cu!(cuModuleLoadData(&mut module, self.0.as_ptr().cast())) }?;
        Ok(Module(module as usize))
    }
}

/// Loaded code.
pub struct Module(usize);

/// A kernel of a module that stays loaded.
#[derive(Clone, Copy)]
pub struct Function(pub usize);

impl Module {
    /// The kernel with this name. The driver may load it only now, and wait as [`Image::load`] does.
    pub fn function(self, name: &CStr) -> Result<Function> {
        let mut function = null_mut();
        // SAFETY: the module is live, and the output is a local.
        unsafe { cu!(cuModuleGetFunction(&mut function, self.0 as _, name.as_ptr())) }?;
        Ok(Function(function as usize))
    }
    /// Waits for all running kernels, without holding up other threads.
    pub fn unload(self) -> Result<()> {
        // SAFETY: the module is live.
        unsafe { cu!(cuModuleUnload(self.0 as _)) }
    }
}

/// A number for the current context that no other in this process ever has.
pub fn context_id() -> Result<u64> {
    let mut id = 0;
    // SAFETY: the output is a local, and null means the current context.
    unsafe { cu!(cuCtxGetId(null_mut(), &mut id)) }.map(|()| id)
}
