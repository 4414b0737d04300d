/* Every component's code is in mca_pml_sennit.so. This keeps the linker from dropping that library. */
extern char SENNIT_SYMBOL;
__attribute__((used)) static const void* const component = &SENNIT_SYMBOL;
