/* The functions of libcuda.so.1 that must answer. */
extern int fake_active_devices(void);

int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { return *value = 0, 0; }
int cuCtxGetCurrent(void **context) { return *context = (void *)16, 0; }
int cuModuleLoadData(void **module, const void *image) { return *module = (void *)16, 0; }
int cuModuleGetFunction(void **function, void *module, const char *name) { return *function = (void *)16, 0; }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    return *active = fake_active_devices() >> device & 1, 0;
}
