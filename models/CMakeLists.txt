file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(zeroshard_models_objects OBJECT ${sources})
zeroshard_target(zeroshard_models_objects)
zeroshard_unite_or_precompile(zeroshard_models_objects torch/nn.h boost/json.hpp)
# A unity build includes the source files, so GCC treats them as headers and warns about members
# whose types are in an anonymous namespace. This option turns that warning off.
target_compile_options(zeroshard_models_objects PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
target_link_libraries(zeroshard_models_objects PUBLIC zeroshard_llama_kernels)

zeroshard_shared_library(zeroshard_models)
add_library(zeroshard::models ALIAS zeroshard_models)
set_target_properties(zeroshard_models PROPERTIES EXPORT_NAME models)
target_link_libraries(zeroshard_models PUBLIC zeroshard PRIVATE zeroshard_models_objects)
