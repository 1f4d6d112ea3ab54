"""Metal, Vulkan and DirectX, through wgpu."""
