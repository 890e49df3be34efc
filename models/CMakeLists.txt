file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(zeroshard_models_objects OBJECT ${sources})
zeroshard_target(zeroshard_models_objects)
zeroshard_precompile(zeroshard_models_objects torch/nn.h boost/json.hpp)
# In a unity build GCC takes source files for headers, and warns about their private types.
target_compile_options(zeroshard_models_objects PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
target_link_libraries(zeroshard_models_objects PUBLIC zeroshard_base torch)

add_library(zeroshard_models SHARED)
add_library(zeroshard::models ALIAS zeroshard_models)
zeroshard_target(zeroshard_models)
set_target_properties(zeroshard_models PROPERTIES EXPORT_NAME models VERSION ${PROJECT_VERSION}
                                                  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_link_libraries(zeroshard_models PUBLIC zeroshard PRIVATE zeroshard_models_objects)
