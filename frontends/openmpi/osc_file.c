/* The code of mca_osc_sennit.so is in mca_pml_sennit.so. This keeps the linker from dropping that library. */
extern char mca_osc_sennit_component;
__attribute__((used)) static const void* const component = &mca_osc_sennit_component;
